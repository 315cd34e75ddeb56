"""Launching the ragged backward kernel, for packed sequences and for padded rows."""

from collections.abc import Collection

from nki_kernels.core.op import Arrays, Call
from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.ops.attention import backward_launch, varlen_launch
from nki_kernels.ops.attention.varlen_backward_plan import RaggedPlan
from nki_kernels.runtime.kernel import load


def launch(call: Call, plan: RaggedPlan, lengths: Lengths, tokens_first: Collection[str]) -> Arrays:
    """dq, dk and dv, as rows, of a call whose operands have a batch axis."""
    out, lse, d_out, d_lse, row_sums = backward_launch.upstream(call)
    d_lse = None if d_lse is None else d_lse.reshape(*d_lse.shape, 1)
    codes = [
        None if x is None else varlen_launch.codes_by_position(x)
        for x in (call.q_codes, call.k_codes)
    ]
    made = load("nki_kernels.kernels.attention.varlen_backward:varlen_backward_kernel")(
        *(call.q, call.k, call.v, out, lse, d_out, d_lse, row_sums),
        *lengths[:4],
        *(varlen_launch.mask_rows(call), lengths.q_ids, lengths.k_ids, call.seed, *codes),
        plan.record(call.dtypes, tokens_first),
    )
    return dict(zip(("dq", "dk", "dv"), made, strict=True))
