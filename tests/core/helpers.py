"""Seeing how a call is cut into launches, without tracing its kernel."""

import dataclasses

from nki_kernels.core.run import run
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.run import call_of


def launching(call, launch):
    """The call of an op that has this launch function."""
    return dataclasses.replace(call, op=dataclasses.replace(call.op, launch=launch))


def launches(function, *args, **options):
    """The call and the plan of each launch that an op's function makes on one device."""
    seen = []

    def launch(call, plan):
        seen.append((call, plan))
        return {}

    launches_of(run, launching(call_of(function, *args, **options).without_values(), launch))
    return seen
