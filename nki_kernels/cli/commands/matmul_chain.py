"""`nki-kernels matmul-chain`"""

from typing import Annotated

import typer

from nki_kernels.cli import options
from nki_kernels.cli.jobs import Job, Limits, run_job
from nki_kernels.cli.operands import Operands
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
    mesh: options.Devices = None,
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
    settings = options.chosen(activation=activation, mesh=options.parse_mesh(mesh))
    with using(mode, target, lnc):
        run_job(Job("matmul_chain", inputs, settings), output, Limits.unless(no_limits), as_json)
