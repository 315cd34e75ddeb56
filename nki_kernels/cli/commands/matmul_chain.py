"""`nki-kernels matmul-chain`"""

import math
from typing import Annotated

import typer

from nki_kernels.cli import options
from nki_kernels.cli.commands.matmul import tile_products
from nki_kernels.cli.jobs import Job, run_job
from nki_kernels.cli.operands import Operands, padded_shape
from nki_kernels.runtime.settings import using


def command(
    a: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, (..., M, K).")] = None,
    b0: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, (K, H).")] = None,
    b1: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, (H, N).")] = None,
    output: options.Output = None,
    shape: Annotated[
        str | None, typer.Option(help="MxKxHxN: use random data of this size.")
    ] = None,
    activation: options.Activation = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    no_limits: options.NoLimits = False,
    as_json: options.Json = False,
) -> None:
    """Compute activation(A @ B0) @ B1 with the middle kept on chip, and check it against numpy."""
    shapes = None
    if shape is not None:
        m, k, hidden, n = options.parse_shape(shape, "MxKxHxN")
        shapes = [(m, k), (k, hidden), (hidden, n)]
    inputs = Operands(dtype, seed).main({"a": a, "b0": b0, "b1": b1}, shapes)
    *rows, k = padded_shape(inputs["a"], 2)
    m, (hidden, n) = math.prod(rows), padded_shape(inputs["b1"], 2)[-2:]
    instructions = tile_products(m, k, hidden) + tile_products(m, hidden, n)
    job = Job("matmul_chain", inputs, options.chosen(activation=activation), m * n, instructions)
    with using(mode, target, lnc):
        run_job(job, output, limits=not no_limits, as_json=as_json)
