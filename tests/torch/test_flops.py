"""`FlopCounterMode` counts the matrix products of every op, as it does PyTorch's own."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import nki_kernels.torch as nkt

T, H, I, E = 6, 8, 12, 3  # noqa: E741 (tokens, hidden, inner, experts)
BOUNDS = [0, 2, 6]


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32, device="meta")


CASES = {  # The shapes, the call, and its multiplications in the forward pass.
    "linear": ([(T, H), (I, H)], nkt.linear, T * H * I),
    "chain": ([(1, T, H), (H, I), (I, H)], nkt.matmul_chain, 2 * T * H * I),
    "qkv": (
        [(1, T, H), (I, H), (4, H), (4, H)],
        lambda *x: nkt.qkv_projection(*x, head_dim=4)[0],
        T * H * (I + 8),
    ),
    "mlp": ([(T, H), (I, H), (I, H), (H, I)], nkt.gated_mlp, 3 * T * H * I),
    "loss": ([(T, H), (I, H)], lambda *x: nkt.linear_cross_entropy(*x, ints(T)), T * H * I),
    "grouped": ([(T, H), (E, H, I)], lambda *x: nkt.grouped_matmul(*x, ints(E)), T * H * I),
    "moe": (
        [(T, H), (E, 2 * I, H), (E, H, I), (T, 2)],
        lambda *x: nkt.moe(*x[:3], ints(T, 2), x[3]),
        2 * 3 * T * H * I,
    ),
    "attention": ([(1, 2, T, H)] * 3, nkt.attention, 2 * T * T * 2 * H),
    "decode": (
        [(1, 2, 1, H), *[(1, 2, T, H)] * 2],
        lambda *x: nkt.decode_attention(*x, [4]),
        2 * 4 * 2 * H,
    ),
    "varlen": (
        [(T, 2, H)] * 3,
        lambda *x: nkt.varlen_attention(*x, BOUNDS, BOUNDS, causal=True),
        2 * (2 * 2 + 4 * 4) * 2 * H,
    ),
    "varlen, unread": (
        [(T, 2, H)] * 3,
        lambda *x: nkt.varlen_attention(*x, ints(3), ints(3), max_seqlen_q=4, max_seqlen_k=4),
        2 * T * 4 * 2 * H,
    ),
    "norm": ([(T, H), (H,)], nkt.rms_norm, 0),
    "softmax": ([(T, H)], nkt.softmax, 0),
    "route": ([(T, E)], lambda x: nkt.route(x, 2)[0], 0),
    "gating": ([(T, H)] * 2, nkt.gated_activation, 0),
}
AGAIN = {"chain": T * H * I, "loss": T * H * I}
"""What a backward pass multiplies a second time."""


def counted(step):
    with FlopCounterMode(display=False) as counter:
        made = step()
    return made, counter.get_total_flops()


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(name):
    shapes, call, products = CASES[name]
    leaves = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    out, forward = counted(lambda: call(*leaves))
    _, backward = counted(lambda: out.backward(torch.empty_like(out)))
    assert (forward, backward) == (2 * products, 4 * products + 2 * AGAIN.get(name, 0))


def test_a_quantized_weight_counts_as_a_plain_one():
    x, weight = (torch.empty(n, H, dtype=torch.bfloat16, device="meta") for n in (T, I))
    assert counted(lambda: nkt.linear(x, nkt.quantize(weight, "int8")))[1] == 2 * T * H * I
