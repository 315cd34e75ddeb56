"""`nki-kernels matmul`"""

import re
from typing import Annotated

import typer

from nki_kernels.arrays import Spec
from nki_kernels.chips import TRN2
from nki_kernels.cli import options
from nki_kernels.cli.jobs import Job, Limits, run_job
from nki_kernels.cli.operands import Operands
from nki_kernels.ops.matmul.arguments import check_matmul
from nki_kernels.ops.matmul.plan import MatmulPlan
from nki_kernels.runtime.settings import using


def command(
    a: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, (..., M, K).")] = None,
    b: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, (..., K, N).")] = None,
    output: options.Output = None,
    shape: Annotated[
        str | None, typer.Option(help="MxKxN or BATCHxMxKxN: use random data of this size.")
    ] = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    transpose_a: Annotated[bool, typer.Option("--transpose-a", help="A is stored (K, M).")] = False,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="B is stored (N, K).")] = False,
    scale: Annotated[
        str | None, typer.Option(help="A number; a file (M, 1) or (1, N); or 'random'.")
    ] = None,
    bias: Annotated[
        str | None, typer.Option(help="A number, a file such as (N,), or 'random'.")
    ] = None,
    activation: options.Activation = None,
    residual: Annotated[str | None, typer.Option(help="A file (..., M, N), or 'random'.")] = None,
    out_dtype: options.OutDtype = None,
    compute_dtype: Annotated[
        str | None, typer.Option(help="Multiply float32 as bfloat16, float16 or tfloat32.")
    ] = None,
    split_k: Annotated[int | None, typer.Option(help="Sum K in this many parts.")] = None,
    plan: options.Pins = None,
    mesh: options.Devices = None,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    no_limits: options.NoLimits = False,
    as_json: options.Json = False,
) -> None:
    """Compute activation(scale * (A @ B) + bias) + residual, and check it against numpy."""
    operands = Operands(dtype, seed)
    shapes = None if shape is None else stored_shapes(shape, transpose_a, transpose_b)
    inputs = operands.main({"a": a, "b": b}, shapes)
    out_dtype = out_dtype and options.parse_dtype(out_dtype)
    a_spec, b_spec = (Spec(inputs[name].spec.shape, "float32") for name in "ab")
    *_, result = check_matmul(
        TRN2, {"a": a_spec, "b": b_spec, "transpose_a": transpose_a, "transpose_b": transpose_b}
    )
    addends = "int32" if out_dtype == "int32" else "float32"
    integers = "int32" if inputs["a"].spec.dtype.name == "int8" else None
    numbers = {}
    for name, text, like in (
        ("scale", scale, Spec(result[-1:], "float32")),
        ("bias", bias, Spec(result[-1:], addends)),
        ("residual", residual, Spec(result, addends)),
    ):
        numbers[name] = _number(text)
        if numbers[name] is None:
            inputs |= operands.extra(name, text, like, integers)
    settings = options.chosen(
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        **numbers,
        activation=activation,
        out_dtype=out_dtype,
        compute_dtype=compute_dtype and options.parse_dtype(compute_dtype),
        split_k=split_k,
        plan=options.parse_plan(MatmulPlan, plan),
        mesh=options.parse_mesh(mesh),
    )
    with using(mode, target, lnc):
        run_job(Job("matmul", inputs, settings), output, Limits.unless(no_limits), as_json)


def stored_shapes(text: str, transpose_a: bool, transpose_b: bool) -> list[tuple[int, ...]]:
    """The shapes of A and B for `--shape`."""
    *batch, m, k, n = options.parse_shape(text, "MxKxN", "BATCHxMxKxN")
    return [
        (*batch, k, m) if transpose_a else (*batch, m, k),
        (*batch, n, k) if transpose_b else (*batch, k, n),
    ]


def _number(text: str | None) -> float | None:
    """An integer stays one, so that an int32 result can take it."""
    try:
        return int(text) if text and re.fullmatch(r"-?[0-9]{1,9}", text) else float(text or "")
    except ValueError:
        return None
