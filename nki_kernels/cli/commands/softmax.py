"""`nki-kernels softmax`"""

from typing import Annotated

import typer

from nki_kernels.cli import options
from nki_kernels.cli.jobs import Job, Limits, run_job
from nki_kernels.cli.operands import Operands
from nki_kernels.runtime.settings import using


def command(
    x: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, of any rank.")] = None,
    output: options.Output = None,
    shape: Annotated[
        str | None, typer.Option(help="Such as ROWSxCOLUMNS: use random data of this size.")
    ] = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    mesh: options.Devices = None,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    no_limits: options.NoLimits = False,
    as_json: options.Json = False,
) -> None:
    """Compute the softmax over X's last axis, and check it against numpy."""
    shapes = None if shape is None else [options.parse_shape(shape)]
    inputs = Operands(dtype, seed).main({"x": x}, shapes)
    settings = options.chosen(mesh=options.parse_mesh(mesh))
    with using(mode, target, lnc):
        run_job(Job("softmax", inputs, settings), output, Limits.unless(no_limits), as_json)
