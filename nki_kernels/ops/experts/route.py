"""`nk.route` and its gradient: their checks and their descriptions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import PARTITIONS
from nki_kernels.core import costs
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.experts.records import Choice, Weighting
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.experts.arguments import check_ids
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

MAX_EXPERTS = 2048
"""Several float32 rows with an element for each are in SBUF at once."""
SCORINGS = ("softmax", "sigmoid")


def route(
    logits: Array,
    top_k: int,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    mesh: Mesh | int | None = None,
) -> tuple[Array, Array]:
    """The float32 weights and int32 ids of each token's `top_k` experts, the best first.

    `logits` is (tokens, experts), and ties go to the lower id. A weight is `scale` times the
    expert's softmax or sigmoid, which `normalize` divides by the sum over the chosen. So a
    normalized softmax is the softmax of the chosen logits.

    Sigmoids are ranked with `bias` (experts,) added, which the weights don't get. Of so many equal
    `groups` of experts, only the `top_groups` with the largest sums of their two best take part.
    With a bias or groups it is the float32 sigmoids that are ranked, so large logits tie.
    """
    arguments = _arguments(logits, normalize, scoring, scale)
    arguments |= {"bias": None if bias is None else checks.array("bias", bias)}
    arguments |= {
        "top_k": checks.integer("top_k", top_k),
        "groups": checks.integer("groups", groups),
    }
    arguments["top_groups"] = checks.integer(
        "top_groups", groups if top_groups is None else top_groups
    )
    check_choice(arguments)
    made = run_on(mesh, Call(ROUTE, arguments, dict(ROUTE.dtypes)))
    return made["weights"], made["ids"]


def route_backward(
    logits: Array,
    ids: Array,
    d_weights: Array,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    mesh: Mesh | int | None = None,
) -> Array:
    """The gradient of `logits`, from the `ids` that `route` chose and its weights' gradient."""
    arguments = _arguments(logits, normalize, scoring, scale)
    logits = arguments["logits"]
    ids, d_weights = check_ids("ids", ids), checks.array("d_weights", d_weights)
    checks.rank("ids", ids, "tokens", "top_k")
    if ids.shape[0] != logits.shape[0] or d_weights.shape != ids.shape:
        raise ValueError(
            f"ids has shape {ids.shape} and d_weights {d_weights.shape}: "
            f"give them one shape, with a row for each of the {logits.shape[0]} tokens"
        )
    if not 0 < ids.shape[1] <= logits.shape[1]:
        raise ValueError(
            f"ids has shape {ids.shape}: choose 1 to {logits.shape[1]} experts a token"
        )
    if isinstance(ids, np.ndarray) and (stray := ids[(ids < 0) | (ids >= logits.shape[1])]).size:
        raise ValueError(
            f"ids has {stray[0]}, which is none of the {logits.shape[1]} experts: "
            "pass the ids that `route` gave"
        )
    arguments |= {"ids": ids, "d_weights": d_weights}
    return run_on(mesh, Call(ROUTE_BACKWARD, arguments, {"dlogits": logits.dtype.name}))["dlogits"]


def check_choice(arguments: Mapping[str, Any]) -> None:
    """It reads only shapes, so PyTorch's fake uses it too."""
    checks.rank("logits", arguments["logits"], "tokens", "experts")
    experts, bias, groups = arguments["logits"].shape[1], arguments["bias"], arguments["groups"]
    top_k, top_groups = (
        checks.integer("top_k", arguments["top_k"]),
        arguments["top_groups"] or groups,
    )
    if arguments["scoring"] != "sigmoid" and (bias is not None or groups > 1):
        raise ValueError("bias and groups rank sigmoids: pass scoring='sigmoid', or leave them out")
    if bias is not None and tuple(bias.shape) != (experts,):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}: give it one number an expert, ({experts},)"
        )
    if experts % checks.integer("groups", groups):
        raise ValueError(f"groups={groups} doesn't divide the {experts} experts: pass a divisor")
    if top_groups > groups:
        raise ValueError(f"top_groups={top_groups} is more than groups={groups}: pass at most that")
    if top_k > (eligible := experts // groups * top_groups):
        raise ValueError(f"top_k={top_k}, but a token has {eligible} experts to choose from")


def _arguments(logits: Array, normalize: bool, scoring: str, scale: float) -> dict[str, Any]:
    logits = checks.array("logits", logits)
    checks.rank("logits", logits, "tokens", "experts")
    if logits.shape[1] > MAX_EXPERTS:
        raise ValueError(f"logits has {logits.shape[1]} experts: pass at most {MAX_EXPERTS}")
    return {
        "logits": logits,
        "normalize": checks.flag("normalize", normalize),
        "scoring": checks.choice("scoring", scoring, SCORINGS),
        "scale": checks.number("scale", scale),
    }


def _results(arguments: Mapping[str, Any]) -> Axes:
    return dict.fromkeys(("weights", "ids"), ("m", arguments["top_k"]))


def _priced(call: Call, passes: int) -> Priced:
    """For so many passes of the vector engine over each tile of logits."""
    (tokens, experts), chip, lnc = call.logits.shape, current().chip, current().lnc
    instructions = ceil_div(tokens, lnc * PARTITIONS) * passes
    ns = costs.launch_ns(lnc) + costs.vector_ns(chip, instructions * experts, instructions)
    return Priced(Weighting(call.scoring, call.normalize, call.scale), ns, instructions + 2)


def _plan(call: Call) -> Priced:
    by_groups = 3 * call.groups + 2 * call.top_groups + 20 if call.groups > 1 else 0
    return _priced(call, 24 + 3 * ceil_div(call.top_k, 8) + by_groups)


def _launch(call: Call, weighting: Weighting) -> Arrays:
    kernel = load("nki_kernels.kernels.experts.route:route_kernel")
    bias = None if call.bias is None else call.bias.reshape(1, -1)
    choice = Choice(call.top_k, call.groups, call.top_groups)
    return dict(zip(("weights", "ids"), kernel(call.logits, bias, choice, weighting), strict=True))


def _launch_backward(call: Call, weighting: Weighting) -> Arrays:
    kernel = load("nki_kernels.kernels.experts.route:route_backward_kernel")
    return {"dlogits": kernel(call.logits, call.ids, call.d_weights, weighting)}


_LOGITS = Spec((130, 48), "float32")
_IDS = (np.arange(130)[:, None] * 5 + np.arange(4) * 7).astype(np.int32) % 48
_GRADIENT = {"logits": _LOGITS, "ids": _IDS, "d_weights": Spec(_IDS.shape, "float32")}
_GROUPED = {"scoring": "sigmoid", "bias": Spec((48,), "float32"), "groups": 4, "top_groups": 2}

ROUTE_BACKWARD = Op(
    function=route_backward,
    operands=lambda arguments: (
        {"logits": ("m", "columns")} | dict.fromkeys(("ids", "d_weights"), ("m", "top_k"))
    ),
    results=lambda arguments: {"dlogits": ("m", "columns")},
    mesh=("m",),
    cuts=[{"m": PARTITIONS}],
    work=lambda call: Work(0, "float32"),
    plans=lambda call: _priced(call, 24 + 3 * call.ids.shape[1]),
    launch=_launch_backward,
    schema="(Tensor logits, Tensor ids, Tensor d_weights, bool normalize=True, "
    'str scoring="softmax", float scale=1.0) -> Tensor',
    cases={
        "softmax": Case(_GRADIENT, quick=True),
        "sigmoid": Case(_GRADIENT | {"scoring": "sigmoid", "scale": 2.5}),
    },
)

ROUTE = Op(
    function=route,
    operands=lambda arguments: {"logits": ("m", "columns"), "bias": ("columns",)},
    results=_results,
    mesh=("m",),
    cuts=[{"m": PARTITIONS}],
    work=lambda call: Work(0, "float32"),
    plans=_plan,
    launch=_launch,
    schema='(Tensor logits, Tensor? bias, int top_k, bool normalize=True, str scoring="softmax", '
    "int groups=1, int? top_groups=None, float scale=1.0) -> (Tensor, Tensor)",
    dtypes={"weights": "float32", "ids": "int32"},
    cases={
        "softmax": Case({"logits": Spec((130, 48), "bfloat16"), "top_k": 10}, quick=True),
        "groups": Case({"logits": _LOGITS, "top_k": 4, "scale": 2.5} | _GROUPED),
    },
)
