"""`nki-kernels tune`"""

from typing import Annotated, Any

import typer

from nki_kernels.arrays import Spec
from nki_kernels.cli import options
from nki_kernels.cli.commands import attention as attention_command
from nki_kernels.cli.commands import matmul as matmul_command
from nki_kernels.cli.operands import RANDOM
from nki_kernels.cli.progress import Stages, showing_progress
from nki_kernels.ops.attention import attention
from nki_kernels.ops.attention_backward import attention_backward
from nki_kernels.ops.matmul import matmul
from nki_kernels.ops.tune import DEFAULT_TRIALS, tune
from nki_kernels.plan.attention import AttentionPlan
from nki_kernels.plan.attention_backward import AttentionBackwardPlan
from nki_kernels.plan.matmul import MatmulPlan
from nki_kernels.runtime.settings import using
from nki_kernels.tuning.search import Progress

_OPS: dict[str, tuple[Any, type]] = {
    "matmul": (matmul, MatmulPlan),
    "attention": (attention, AttentionPlan),
    "attention-backward": (attention_backward, AttentionBackwardPlan),
}
_SHAPE = "MxKxN or BATCHxMxKxN; for attention BATCHxHEADSxLENGTHxDIM. May be repeated."


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def command(
    shape: Annotated[list[str], _option(_SHAPE)],
    op: Annotated[str, typer.Argument(help=f"One of {', '.join(_OPS)}.")] = "matmul",
    dtype: Annotated[str, _option("The operands' dtype.")] = "bfloat16",
    transpose_a: Annotated[bool, _option("Matmul: A is stored (K, M).", "--transpose-a")] = False,
    transpose_b: Annotated[bool, _option("Matmul: B is stored (N, K).", "--transpose-b")] = False,
    scale: Annotated[float | None, _option("With this number as the scale.")] = None,
    bias: Annotated[str | None, _option("Matmul: with a bias (N,) of this dtype.")] = None,
    residual: Annotated[str | None, _option("Matmul: with a residual of this dtype.")] = None,
    activation: options.Activation = None,
    out_dtype: options.OutDtype = None,
    compute_dtype: Annotated[str | None, _option("Matmul: multiply float32 as this.")] = None,
    split_k: Annotated[int | None, _option("Matmul: pin the parts of K.")] = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="Attention: key heads.")] = None,
    keys: Annotated[int | None, typer.Option(min=1, help="Attention: the keys' length.")] = None,
    causal: Annotated[bool, _option("Attention: causal.", "--causal")] = False,
    window: Annotated[str | None, _option("Attention: a width, or LEFT,RIGHT.")] = None,
    softcap: Annotated[float | None, _option("Attention: the cap of the scores.")] = None,
    plan: options.Pins = None,
    mesh: options.Devices = None,
    trials: Annotated[int, typer.Option(min=0, help="Plans to time; 0 for all.")] = DEFAULT_TRIALS,
    save: Annotated[bool, _option("Keep the winner for later calls.")] = True,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    as_json: options.Json = False,
) -> None:
    """Time the legal plans of a problem, and keep the fastest in the tuning cache."""
    op = op.replace("_", "-")
    if op not in _OPS:
        raise ValueError(f"op {op!r} is unknown: use one of {', '.join(_OPS)}")
    of_matmul = options.chosen(
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        bias=bias,
        residual=residual,
        activation=activation,
        out_dtype=out_dtype and options.parse_dtype(out_dtype),
        compute_dtype=compute_dtype and options.parse_dtype(compute_dtype),
        split_k=split_k,
    )
    of_attention = options.chosen(
        kv_heads=kv_heads,
        keys=keys,
        causal=causal,
        window=window and attention_command.parse_window(window),
        softcap=softcap,
    )
    for name in of_attention if op == "matmul" else of_matmul:
        raise ValueError(f"--{name.replace('_', '-')} is not an option of {op}: leave it out")
    function, plan_kind = _OPS[op]
    dtype, pins = options.parse_dtype(dtype), options.parse_plan(plan_kind, plan)
    shared = options.chosen(scale=scale, plan=pins, mesh=options.parse_mesh(mesh))
    calls = {
        text: _matmul(text, dtype, **of_matmul)
        if op == "matmul"
        else _attention(text, dtype, op != "attention", **of_attention)
        for text in shape
    }
    results = {}
    with using(mode, target, lnc), showing_progress() as stages:
        for text, (arrays, keywords) in calls.items():
            keywords |= shared | {"trials": trials or None, "save": save}
            results[text] = tune(function, *arrays, progress=_advancing(stages, text), **keywords)
    if as_json:
        listed = [{"shape": text, **result.to_dict()} for text, result in results.items()]
        typer.echo(options.to_json({"results": listed}))
    else:
        typer.echo("\n\n".join(f"{text} {result}" for text, result in results.items()))


def _matmul(text: str, dtype: str, **given: Any) -> tuple[list[Spec], dict[str, Any]]:
    (*batch, m, _), (*_, n) = matmul_command.stored_shapes(text, False, False)
    for name, shape in (("bias", (n,)), ("residual", (*batch, m, n))):
        if name in given:
            # The matmul command's random terms are float32.
            term_dtype = "float32" if given[name] == RANDOM else options.parse_dtype(given[name])
            given[name] = Spec(shape, term_dtype)
    shapes = matmul_command.stored_shapes(text, "transpose_a" in given, "transpose_b" in given)
    return [Spec(shape, dtype) for shape in shapes], given


def _attention(
    text: str, dtype: str, backward: bool, **given: Any
) -> tuple[list[Spec], dict[str, Any]]:
    kv_heads, keys = given.pop("kv_heads", None), given.pop("keys", None)
    shapes = attention_command.stored_shapes(text, kv_heads, keys, None, False)
    q, k, v = (Spec(shape, dtype) for shape in shapes or ())
    return [q, k, v, *([q, Spec(q.shape[:3], "float32"), q] if backward else [])], given


def _advancing(stages: Stages, shape: str) -> Progress:
    stages.begin(f"planning {shape}")
    started = False

    def advance(done: int, total: int) -> None:
        nonlocal started
        if not started:
            stages.begin(f"timing {total} plans for {shape}", total)
        stages.advance(1 if started else done)
        started = True

    return advance
