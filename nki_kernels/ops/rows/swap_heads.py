"""The change between the layouts "HND" and "NHD", where no other kernel can make it in passing."""

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.core.run import run
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.ops.rows.rope import MAX_DIM
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def swap_heads(x: Array, *, mesh: Mesh | int | None = None) -> Array:
    """(batch, heads, tokens, dim) as (batch, tokens, heads, dim), or the other way."""
    x = checks.array("x", x)
    checks.rank("x", x, "batch", "heads", "tokens", "dim")
    return run_on(mesh, Call(SWAP_HEADS, {"x": x}, {"out": x.dtype.name}))["out"]


def swapped(x: Array) -> Array:
    """`swap_heads` within an op that has already counted its work."""
    return run(Call(SWAP_HEADS, {"x": x}, {"out": x.dtype.name}))["out"]


def _plan(call: Call) -> Priced:
    chip, lnc, (batch, *sizes, dim) = current().chip, current().lnc, call.x.shape
    together, row_bytes = max(1, MAX_DIM // dim), dim * call.x.dtype.itemsize
    steps = batch * ceil_div(max(sizes), lnc * TILE) * ceil_div(min(sizes), together)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, 2 * call.x.nbytes / lnc, row_bytes)
    return Priced(together, ns, 2 * steps)


def _launch(call: Call, together: int) -> Arrays:
    return {"out": load("nki_kernels.kernels.rows.swap_heads:swap_heads_kernel")(call.x, together)}


SWAP_HEADS = Op(
    function=swap_heads,
    operands=lambda arguments: {"x": ("batch", "heads", "m", "dim")},
    results=lambda arguments: {"out": ("batch", "m", "heads", "dim")},
    mesh=("batch", "heads", "m"),
    cuts=[{"batch": 1}, {"m": TILE, "heads": TILE}, {"m": 1, "heads": 1}],
    work=lambda call: Work(0, call.x.dtype.name),
    plans=_plan,
    launch=_launch,
    schema="(Tensor x) -> Tensor",
    cases={"to-tokens-first": Case({"x": Spec((2, 3, 300, 40), "bfloat16")}, quick=True)},
)
