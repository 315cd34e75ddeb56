"""`nki-kernels tune`"""

import inspect
import itertools
from typing import Annotated, Any

import numpy as np
import typer

from nki_kernels.arrays import Spec
from nki_kernels.cli import options
from nki_kernels.cli.commands import attention as attention_command
from nki_kernels.cli.commands import matmul as matmul_command
from nki_kernels.cli.operands import RANDOM
from nki_kernels.cli.progress import Stages, showing_progress
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.settings import using
from nki_kernels.tuning.search import Progress
from nki_kernels.tuning.tune import DEFAULT_TRIALS, tune

Arguments = dict[str, Any]
_SHAPE = (
    "MxKxN or BATCHxMxKxN; for the chain MxKxHxN; for the MLP TOKENSxHIDDENxINNER; "
    "for softmax ROWSxCOLUMNS; for attention BATCHxHEADSxLENGTHxDIM. May be repeated."
)
_NAMES = (
    "matmul, matmul-chain, gated-mlp, softmax, attention, attention-backward, varlen-attention "
    "or decode-attention"
)


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


def command(
    shape: Annotated[list[str], _option(_SHAPE)],
    op: Annotated[str, typer.Argument(help=f"One of {_NAMES}.")] = "matmul",
    dtype: Annotated[str, _option("The operands' dtype.")] = "bfloat16",
    transpose_a: Annotated[bool, _option("Matmul: A is stored (K, M).", "--transpose-a")] = False,
    transpose_b: Annotated[bool, _option("Matmul: B is stored (N, K).", "--transpose-b")] = False,
    scale: Annotated[float | None, _option("With this number as the scale.")] = None,
    bias: Annotated[str | None, _option("Matmul: with a bias (N,) of this dtype.")] = None,
    residual: Annotated[str | None, _option("Matmul, MLP: with a residual of this dtype.")] = None,
    norm: Annotated[bool, _option("MLP: with its RMSNorm.", "--norm")] = False,
    quantize: Annotated[str | None, _option("Matmul, MLP: weights in fp8 or int8.")] = None,
    block: Annotated[int | None, _option("With --quantize: 128 for scales of blocks.")] = None,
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
    name, dtype = op.replace("-", "_"), options.parse_dtype(dtype)
    if name in OPS and name not in _OPERANDS:
        raise ValueError(f"{op} is planned by a rule of thumb, with no choices: tune {_NAMES}")
    if name not in _OPERANDS:
        raise ValueError(f"op {op!r} is unknown: use one of {_NAMES}")
    given = options.chosen(
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        scale=scale,
        bias=bias,
        residual=residual,
        norm=norm,
        quantize=quantize,
        block=block,
        activation=activation,
        out_dtype=out_dtype and options.parse_dtype(out_dtype),
        compute_dtype=compute_dtype and options.parse_dtype(compute_dtype),
        split_k=split_k,
        kv_heads=kv_heads,
        keys=keys,
        causal=causal,
        window=window and attention_command.parse_window(window),
        softcap=softcap,
        plan=options.parse_fields(plan, "--plan") or None,
        mesh=options.parse_mesh(mesh),
    )
    function = OPS[name].function
    with using(mode, target, lnc):  # The chip decides which fp8 a weight has.
        calls = {text: _OPERANDS[name](text, dtype, dict(given)) for text in shape}
    for option, value in calls[shape[0]].items():
        names_a_dtype = option in ("bias", "residual") and isinstance(value, str)
        if names_a_dtype or option not in inspect.signature(function).parameters:
            raise ValueError(f"--{option.replace('_', '-')} is not an option of {op}: leave it out")
    results = {}
    with using(mode, target, lnc), showing_progress() as stages:
        for text, arguments in calls.items():
            progress = _advancing(stages, text)
            results[text] = tune(
                function, trials=trials or None, save=save, progress=progress, **arguments
            )
    if as_json:
        listed = [{"shape": text, **result.to_dict()} for text, result in results.items()]
        typer.echo(options.to_json({"results": listed}))
    else:
        typer.echo("\n\n".join(f"{text} {result}" for text, result in results.items()))


def _matmul(text: str, dtype: str, given: Arguments) -> Arguments:
    (*batch, m, _), (*_, n) = matmul_command.stored_shapes(text, False, False)
    for name, shape in (("bias", (n,)), ("residual", (*batch, m, n))):
        if name in given:
            given[name] = _term(given[name], shape)
    a, b = matmul_command.stored_shapes(text, "transpose_a" in given, "transpose_b" in given)
    weights = _weights(given, dtype, b=b)
    return given | {"a": Spec(a, dtype)} | weights


def _mlp(text: str, dtype: str, given: Arguments) -> Arguments:
    tokens, hidden, inner = options.parse_shape(text, "TOKENSxHIDDENxINNER")
    if "residual" in given:
        given["residual"] = _term(given["residual"], (tokens, hidden))
    if given.pop("norm", False):
        given["norm_weight"] = Spec((hidden,), dtype)
    first, last = (inner, hidden), (hidden, inner)
    weights = _weights(given, dtype, w_gate=first, w_up=first, w_down=last)
    return given | {"x": Spec((tokens, hidden), dtype)} | weights


def _term(dtype: str, shape: tuple[int, ...]) -> Spec:
    """The matmul command's random terms are float32."""
    return Spec(shape, "float32" if dtype == RANDOM else options.parse_dtype(dtype))


def _weights(given: Arguments, dtype: str, **shapes: tuple[int, ...]) -> Arguments:
    """It takes the options of weights in 8 bits out of those `given`."""
    codes, block = given.pop("quantize", None), given.pop("block", None)
    if block is not None and codes is None:
        raise ValueError("--block is for weights in 8 bits: add --quantize fp8, or leave it out")
    specs = {name: Spec(shape, dtype) for name, shape in shapes.items()}
    return (
        specs if codes is None else {n: quantize(w, codes, block=block) for n, w in specs.items()}
    )


def _chain(text: str, dtype: str, given: Arguments) -> Arguments:
    shapes = itertools.pairwise(options.parse_shape(text, "MxKxHxN"))
    return given | {x: Spec(each, dtype) for x, each in zip(("a", "b0", "b1"), shapes, strict=True)}


def _attention(text: str, dtype: str, given: Arguments) -> Arguments:
    kv_heads, keys = given.pop("kv_heads", None), given.pop("keys", None)
    shapes = attention_command.stored_shapes(text, kv_heads, keys, None, False) or ()
    return given | {name: Spec(shape, dtype) for name, shape in zip("qkv", shapes, strict=True)}


def _backward(text: str, dtype: str, given: Arguments) -> Arguments:
    given = _attention(text, dtype, given)
    q = given["q"]
    return given | {"out": q, "lse": Spec(q.shape[:3], "float32"), "d_out": q}


def _varlen(text: str, dtype: str, given: Arguments) -> Arguments:
    """So many sequences of one length."""
    given = _attention(text, dtype, given)
    for name in "qkv":
        batch, heads, length, dim = given[name].shape
        given[name] = Spec((batch * length, heads, dim), dtype)
        if name != "v":
            given[f"cu_seqlens_{name}"] = np.arange(batch + 1) * length
    return given


def _decode(text: str, dtype: str, given: Arguments) -> Arguments:
    given = _attention(text, dtype, given)
    caches = {f"{name}_cache": given.pop(name) for name in "kv"}
    return given | caches | {"lengths": Spec(given["q"].shape[:1], "int32")}


_OPERANDS = {
    "matmul": _matmul,
    "matmul_chain": _chain,
    "gated_mlp": _mlp,
    "softmax": lambda text, dtype, given: given | {"x": Spec(options.parse_shape(text), dtype)},
    "attention": _attention,
    "attention_backward": _backward,
    "varlen_attention": _varlen,
    "decode_attention": _decode,
}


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
