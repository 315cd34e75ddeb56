"""`nki-kernels softmax`"""

import math
from typing import Annotated

import typer

from nki_kernels.cli import options
from nki_kernels.cli.jobs import Job, run_job
from nki_kernels.cli.operands import Operands, padded_shape
from nki_kernels.runtime.settings import using


def command(
    x: Annotated[str | None, typer.Argument(help="FILE or FILE:NAME, of any rank.")] = None,
    output: options.Output = None,
    shape: Annotated[
        str | None, typer.Option(help="Such as ROWSxCOLUMNS: use random data of this size.")
    ] = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    no_limits: options.NoLimits = False,
    as_json: options.Json = False,
) -> None:
    """Compute the softmax over X's last axis, and check it against numpy."""
    shapes = None if shape is None else [options.parse_shape(shape)]
    inputs = Operands(dtype, seed).main({"x": x}, shapes)
    *rows, _ = padded_shape(inputs["x"], 2)
    # Each 128 rows are at least loaded, reduced, exponentiated, scaled and stored.
    job = Job("softmax", inputs, {}, inputs["x"].spec.size, 5 * math.ceil(math.prod(rows) / 128))
    with using(mode, target, lnc):
        run_job(job, output, limits=not no_limits, as_json=as_json)
