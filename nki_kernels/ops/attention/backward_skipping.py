"""The dense backward pass on the ragged kernel, for the calls that `skipping.py` describes."""

import dataclasses
import functools
from typing import Any

from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.core.split import estimate
from nki_kernels.ops.attention import (
    backward_launch,
    skipping,
    varlen_backward_launch,
    varlen_backward_plan,
    varlen_launch,
)
from nki_kernels.ops.attention.varlen_backward_plan import RaggedPlan
from nki_kernels.runtime.settings import current


def chosen(call: Call, mesh: Any) -> Call:
    """A checked call, for the ragged kernel or else with masks for the dense one."""
    if (found := skipping.declared(call, mesh)) is not None:
        ragged = Call(_on_the_ragged_kernel(call.op), found, call.dtypes, call.pins)
        if _is_worthwhile(ragged, call):
            return ragged
    return skipping.masked(call)


def _is_worthwhile(ragged: Call, dense: Call) -> bool:
    lengths, settings = skipping.lengths_of(ragged), current()
    if _plan(ragged).instructions > settings.max_instructions * ragged.sizes["kv_heads"]:
        return False
    if ragged.query_offset is not None:  # It would take a mask as large as the scores.
        return True
    if not varlen_launch.can_read(*lengths[:-1]):
        return ragged.sizes["keys"] > skipping.FEWEST_UNREAD_KEYS
    ns = _plan(ragged).plan.ns(lengths, settings.chip, settings.lnc)
    return ns < skipping.GAIN * estimate(skipping.masked(dense)).ns


def _plan(call: Call) -> Priced:
    settings = current()
    return varlen_backward_plan.priced(
        skipping.problem(call), settings.chip, settings.lnc, call.pins
    )


def _launch(call: Call, plan: RaggedPlan) -> Arrays:
    lengths = skipping.with_values(skipping.lengths_of(call), plan.batch)
    by_token = ("out", "d_out") if call.out_layout == "NHD" else ()
    made = varlen_backward_launch.launch(call, plan, lengths, by_token)
    return made | backward_launch.sinks_gradient(call)


def _work(call: Call) -> Work:
    return backward_launch.work(call, skipping.visible_pairs(call))


@functools.cache
def _on_the_ragged_kernel(dense: Op) -> Op:
    return dataclasses.replace(
        dense,
        positions=None,
        mesh=("batch", "heads"),
        cuts=[{"batch": 1}, {"heads": 1}],
        work=_work,
        plans=_plan,
        launch=_launch,
    )
