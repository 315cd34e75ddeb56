"""What each rank of a torchrun job checks: `torchrun -m tests.torch.distributed_job CHECK...`."""

import datetime
import functools
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode

import nki_kernels.torch as nkt
from tests.qkv.helpers import EVERY_TERM
from tests.torch.helpers import (
    ACTIVATIONS,
    assert_close,
    causal_window,
    mlp_tensors,
    plain_attention,
    plain_cross_entropy,
    plain_gating,
    plain_grouped_matmul,
    plain_mlp,
    plain_moe,
    plain_qkv,
    plain_rope,
    qkv_tensors,
    random_tensors,
    value_and_gradients,
    weights_for,
    with_terms,
)

WHOLE, BF16 = Replicate(), torch.bfloat16


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2))


def spread(mesh, tensors, placements):
    return [
        distribute_tensor(x, mesh, places) for x, places in zip(tensors, placements, strict=True)
    ]


def check(mesh, ours, stock, tensors, placements, result=None):
    """On DTensors, the value and gradients are PyTorch's.

    Given the `result`'s placements, the forward pass must reach them with no communication.
    """
    shards = [x.requires_grad_() for x in spread(mesh, tensors, placements)]
    out = ours(*shards)
    if result is not None:
        with CommDebugMode() as traffic:
            ours(*shards)
        assert (list(out.placements), traffic.get_total_counts()) == (result, 0)
    whole = out.full_tensor()
    found = [whole, *torch.autograd.grad(whole, shards, weights_for(whole))]
    expected = value_and_gradients(stock, [x.double() for x in tensors])
    assert_close(whole, expected[0])
    for gradient, wanted in zip(found[1:], expected[1:], strict=True):
        assert_close(gradient.full_tensor(), wanted)


def linear_pair(activation):
    return (
        lambda *tensors: nkt.linear(*tensors, activation=activation),
        lambda *tensors: ACTIVATIONS[activation](nn.functional.linear(*tensors)),
    )


def matmul():
    mesh = line()
    for dtype, activation in ((torch.float32, None), (torch.bfloat16, "gelu")):
        tensors = random_tensors((4, 5, 23), (19, 23), (19,), dtype=dtype)
        pair = linear_pair(activation)
        check(mesh, *pair, tensors, [[WHOLE], [Shard(0)], [Shard(0)]], [Shard(2)])  # columns
        check(mesh, *pair, tensors, [[Shard(2)], [Shard(1)], [WHOLE]])  # rows
        check(mesh, *pair, tensors, [[Shard(0)], [WHOLE], [WHOLE]], [Shard(0)])  # data
    full_bias = random_tensors((4, 5, 23), (19, 23), (5, 19))
    check(mesh, nkt.linear, nn.functional.linear, full_bias, [[Shard(2)], [Shard(1)], [WHOLE]])
    square = random_tensors((12, 12), (12, 12))
    check(mesh, nkt.matmul, torch.matmul, square, [[Shard(1)], [Shard(0)]], [Partial()])
    check(mesh, nkt.linear, nn.functional.linear, square, [[Shard(1)], [Shard(0)]])


def every_placement():
    mesh, choices = line(), ([WHOLE], [Shard(0)], [Shard(1)])
    for placements in itertools.product(choices, choices, choices[:2]):
        check(mesh, *linear_pair("tanh"), random_tensors((3, 9), (5, 9), (5,)), placements)


def rounding():
    """Partial sums of 257 and -256 leave 1 only in float32; the bias and relu come after, once."""
    weight = torch.zeros(2, 256, dtype=torch.bfloat16)
    weight[0, :2], weight[0, -1] = torch.tensor([256, 1]), -256
    weight[1, 0], weight[1, -1] = 128, -256
    tensors = torch.ones(1, 256).bfloat16(), weight, torch.tensor([100, 100]).bfloat16()
    shards = spread(line(), tensors, [[Shard(1)], [Shard(1)], [WHOLE]])
    assert nkt.linear(*shards, activation="relu").full_tensor().tolist() == [[101, 0]]
    assert nkt.linear(*shards[:2]).full_tensor().tolist() == [[1, -128]]


def two_dimensions():
    mesh, tensors = grid(), random_tensors((10, 23), (23, 19))
    pair = nkt.matmul, torch.matmul
    check(mesh, *pair, tensors, [[Shard(0), WHOLE], [WHOLE, Shard(1)]], [Shard(0), Shard(1)])
    check(mesh, *pair, tensors, [[Shard(0), Shard(1)], [WHOLE, Shard(0)]], [Shard(0), Partial()])
    check(mesh, *pair, [x.bfloat16() for x in tensors], [[Shard(0), Shard(1)]] * 2)
    both = [Shard(0), Shard(1)]
    tensors = random_tensors((2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    check(mesh, *causal_pair(), tensors, [both] * 3, both)
    check(mesh, *causal_pair(nkt.ring_attention), tensors, [[Shard(1), Shard(2)]] * 3)


def causal_pair(attention=nkt.attention):
    return (
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: plain_attention(q, k, v, causal_window(q.shape[2], k.shape[2]))[0],
    )


def dropped(q, k, v):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nkt.scaled_dot_product_attention(q, k, v, dropout_p=0.5)


def heads():
    mesh, by_head = line(), [Shard(1)]
    for query_heads, key_heads, local in ((8, 4, True), (7, 7, True), (10, 5, False)):
        tensors = random_tensors((2, query_heads, 9, 8), *[(2, key_heads, 11, 8)] * 2)
        check(mesh, *causal_pair(), tensors, [by_head] * 3, by_head if local else None)
    tensors = random_tensors((4, 4, 9, 8), (4, 1, 9, 8), (4, 1, 9, 8), (9, 9), (4,))
    pair = (
        lambda q, k, v, bias, sinks: nkt.attention(q, k, v, bias=bias, sinks=sinks),
        lambda q, k, v, bias, sinks: plain_attention(q, k, v, bias=bias, sinks=sinks)[0],
    )
    check(mesh, *pair, tensors, [by_head, [WHOLE], [WHOLE], [WHOLE], [Shard(0)]], by_head)
    check(mesh, *pair, tensors, [*[[Shard(0)]] * 3, [WHOLE], [WHOLE]], [Shard(0)])
    pair = dropped, lambda *tensors: dropped(*(x.float() for x in tensors)).double()
    check(mesh, *pair, random_tensors(*[(1, 4, 9, 8)] * 3), [by_head] * 3, by_head)
    pair = nkt.scaled_dot_product_attention, nn.functional.scaled_dot_product_attention
    check(mesh, *pair, random_tensors(*[(1, 4, 9, 8)] * 3), [by_head] * 3, by_head)
    check(mesh, *pair, random_tensors((3, 4, 9, 8), *[(1, 4, 9, 8)] * 2), [by_head] * 3, by_head)


def decode():
    mesh, lengths = line(), torch.tensor([9, 2, 30, 5], dtype=torch.int32)
    tensors = random_tensors((4, 8, 1, 8), (4, 4, 32, 8), (4, 4, 32, 8))
    keep = torch.arange(32) < lengths.reshape(4, 1, 1, 1)
    for place, of_lengths in ((Shard(1), WHOLE), (Shard(0), Shard(0))):
        ours = functools.partial(
            nkt.decode_attention, lengths=distribute_tensor(lengths, mesh, [of_lengths])
        )
        check(mesh, ours, lambda *x: plain_attention(*x, keep)[0], tensors, [[place]] * 3, [place])

    table = distribute_tensor(torch.zeros(4, 1, dtype=torch.int32), mesh, [Shard(0)])
    on_one_page = functools.partial(ours, block_table=table)
    pool = [tensors[0], tensors[1][:1], tensors[2][:1]]
    placements = [[Shard(0)], [WHOLE], [WHOLE]]
    check(mesh, on_one_page, lambda *x: plain_attention(*x, keep)[0], pool, placements, [Shard(0)])

    new, scales = torch.ones(4, 4, 1, 8), {"k_scale": 0.5, "v_scale": [1.0, 2.0, 4.0, 0.5]}
    for place in (Shard(0), Shard(1)):
        blank = torch.zeros(2, 4, 4, 32, 8, dtype=torch.float8_e5m2)
        caches = [
            DTensor.from_local(x.chunk(mesh.size(), place.dim)[0].clone(), mesh, [place])
            for x in blank
        ]
        q = distribute_tensor(new, mesh, [place])
        nkt.append_kv(*caches, q, q, lengths - 1, **scales)
        out = nkt.decode_attention(q, *caches, lengths, starts=lengths - 1, **scales)
        assert torch.equal(out.full_tensor(), new)


def softmax():
    mesh, pair = line(), (nkt.softmax, lambda x: x.softmax(-1))
    for shape, axis in (((5, 7, 9), 0), ((5, 7, 9), 1), ((1, 6, 9), 1)):
        check(mesh, *pair, random_tensors(shape), [[Shard(axis)]], [Shard(axis)])
    for shape in ((5, 9), (9,)):
        check(mesh, *pair, random_tensors(shape), [[Shard(len(shape) - 1)]])


def norm():
    mesh, tensors = line(), random_tensors((5, 7, 9), (9,))
    pair = nkt.rms_norm, lambda x, weight: nn.functional.rms_norm(x, (9,), weight, 1e-6)
    for axis in (0, 1):
        check(mesh, *pair, tensors, [[Shard(axis)], [WHOLE]], [Shard(axis)])
    check(mesh, *pair, tensors, [[Shard(2)], [Shard(0)]])


def rope():
    mesh = line()
    for batch, axis, of_tables in (
        (4, 0, Shard(0)),
        (1, 0, WHOLE),
        (4, 1, WHOLE),
        (1, 2, Shard(1)),
    ):
        x, *tables = random_tensors((4, 5, 7, 8), *[(batch, 7, 6)] * 2)
        cos, sin = spread(mesh, tables, [[of_tables]] * 2)
        ours = functools.partial(nkt.rope, cos=cos, sin=sin)
        stock = functools.partial(plain_rope, cos=tables[0], sin=tables[1])
        check(mesh, ours, stock, [x], [[Shard(axis)]], [Shard(axis)])
    check(mesh, ours, stock, [x], [[Shard(3)]])


def chain():
    mesh, shapes = line(), ((4, 5, 12), (12, 10), (10, 9))
    pair = (
        functools.partial(nkt.matmul_chain, activation="tanh"),
        lambda a, b0, b1: (a @ b0).tanh() @ b1,
    )
    for places, result in (
        ((Shard(0), WHOLE, WHOLE), [Shard(0)]),
        ((WHOLE, WHOLE, Shard(1)), [Shard(2)]),
        ((WHOLE, Shard(1), Shard(0)), [Partial()]),
        ((Shard(2), Shard(0), WHOLE), None),  # The activation needs the whole sum over K.
    ):
        check(mesh, *pair, random_tensors(*shapes), [[place] for place in places], result)
    narrow = random_tensors(*shapes, dtype=torch.bfloat16)
    out = nkt.matmul_chain(*spread(mesh, narrow, [[WHOLE], [Shard(1)], [Shard(0)]]))
    assert_close(out.full_tensor(), nkt.matmul_chain(*narrow).double())


def mlp():
    mesh, terms = line(), ("norm_weight", "gate_bias", "up_bias", "down_bias")
    pair = [with_terms(f, *terms, adds_x=True) for f in (nkt.gated_mlp, plain_mlp)]
    by_inner = [Shard(0), Shard(0), Shard(1), WHOLE, Shard(0), Shard(0), WHOLE]
    for dtype in (torch.float32, torch.bfloat16):
        tensors = mlp_tensors((4, 8, 12), 19, *terms, dtype=dtype)
        for of_x, others, result in (
            (WHOLE, by_inner, None),
            (Shard(1), by_inner, None),
            (Shard(0), [WHOLE] * 7, [Shard(0)]),
            (Shard(1), [WHOLE] * 7, [Shard(1)]),
            (Shard(2), [Shard(0)] * 7, None),
        ):
            check(mesh, *pair, tensors, [[place] for place in (of_x, *others)], result)
    both = [[Shard(0), WHOLE], *([WHOLE, place] for place in by_inner)]
    check(grid(), *pair, tensors, both)
    bare = [[place] for place in (WHOLE, *by_inner[:3])]
    check(mesh, nkt.gated_mlp, plain_mlp, mlp_tensors((5, 12), 19), bare, [Partial()])
    pair = nkt.gated_activation, plain_gating
    check(mesh, *pair, random_tensors((3, 9), (3, 9)), [[Shard(1)]] * 2, [Shard(1)])


def experts():
    mesh, ids = line(), torch.arange(16).reshape(8, 2) % 6
    tensors = random_tensors((8, 12), (5, 2, 7, 12), (5, 12, 7), (8, 2), (5, 2, 7), (5, 12))

    def ours(x, w_gate_up, w_down, weights, gate_up_bias, down_bias):
        own_ids = distribute_tensor(ids, mesh, weights.placements, src_data_rank=None)
        terms = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "residual": x}
        return nkt.moe(x, w_gate_up, w_down, own_ids, weights, **terms)

    def stock(x, w_gate_up, w_down, weights, gate_up_bias, down_bias):
        biases = gate_up_bias.flatten(1), down_bias
        return x + plain_moe(x, w_gate_up.flatten(1, 2), w_down, ids, weights, biases)

    first, third = Shard(0), Shard(2)
    for places in (
        (WHOLE, first, first, WHOLE, first, first),
        (first, first, first, first, first, first),
        (WHOLE, third, third, WHOLE, third, WHOLE),
        (first, WHOLE, WHOLE, first, WHOLE, WHOLE),
    ):
        check(mesh, ours, stock, tensors, [[place] for place in places])
        shards = spread(mesh, tensors, [[place] for place in places])
        if places[0] == WHOLE:
            with CommDebugMode() as traffic:
                ours(*(x.requires_grad_() for x in shards))
            assert traffic.get_total_counts() == 1
    best = lambda x: nkt.route(x, 2)[0], lambda x: x.topk(2).values.softmax(-1)
    check(mesh, *best, tensors[:1], [[first]], [first])


def qkv():
    mesh, tables = line(), random_tensors((1, 8, 4), (1, 8, 4))
    cos, sin = spread(mesh, tables, [[WHOLE]] * 2)

    def mixed(projection, cos, sin, *tensors):
        terms = dict(zip(EVERY_TERM, tensors[4:], strict=True))
        q, k, v, x = projection(*tensors[:4], head_dim=4, cos=cos, sin=sin, **terms, return_x=True)
        heads = q.unflatten(1, (-1, 2)) * (k + 2 * v)[:, :, None]
        return heads * x[:, None, None, :, 0:4]

    ours = functools.partial(mixed, nkt.qkv_projection, cos, sin)
    stock = functools.partial(mixed, plain_qkv, *tables)
    tensors = qkv_tensors((4, 8, 12), 8, 4, 4, *EVERY_TERM)
    by_heads = [*[Shard(0)] * 3, WHOLE, *[Shard(0)] * 3, WHOLE, WHOLE]
    for of_x, others, result in (
        (WHOLE, by_heads, [Shard(1)]),
        (Shard(1), by_heads, None),
        (Shard(0), [WHOLE] * 9, [Shard(0)]),
        (Shard(1), [WHOLE] * 9, None),
    ):
        check(mesh, ours, stock, tensors, [[place] for place in (of_x, *others)], result)
    both = [[Shard(0), WHOLE], *([WHOLE, place] for place in by_heads)]
    on_grid = functools.partial(
        mixed, nkt.qkv_projection, *spread(grid(), tables, [[WHOLE] * 2] * 2)
    )
    check(
        grid(),
        on_grid,
        stock,
        qkv_tensors((4, 8, 12), 4, 2, 4, *EVERY_TERM),
        both,
        [Shard(0), Shard(1)],
    )
    for kv_heads in (1, 3):  # The weights' shards don't end where their heads do.
        x, *weights = qkv_tensors((2, 3, 12), 2 * kv_heads, kv_heads, 4)
        shards = spread(mesh, [x, *weights], [[WHOLE], *[[Shard(0)]] * 3])
        found = nkt.qkv_projection(*shards, head_dim=4)
        for result, expected in zip(found, plain_qkv(x, *weights, 4), strict=True):
            assert_close(result.full_tensor(), expected)
    shards = spread(mesh, tensors[:4], [[WHOLE], *[[Shard(0)]] * 3])
    with CommDebugMode() as traffic:
        x = shards[0].detach().requires_grad_()
        made = nkt.qkv_projection(x, *shards[1:], head_dim=4, return_x=True)
        torch.autograd.grad(made, x, [each.detach() for each in made])
    assert traffic.get_total_counts() == 1
    k_cache, v_cache = spread(mesh, torch.zeros(2, 4, 4, 10, 4), [[Shard(1)]] * 2)
    cache = {"k_cache": k_cache, "v_cache": v_cache, "positions": [2] * 4}
    q, k, _ = nkt.qkv_projection(*shards, head_dim=4, **cache)
    assert_close(q.full_tensor(), plain_qkv(*tensors[:4], 4)[0])
    assert torch.equal(k_cache.full_tensor()[:, :, 2:], k.full_tensor())


def residual():
    mesh, tensors = line(), random_tensors((4, 8, 23), (19, 23), (4, 8, 19))
    pair = lambda x, w, r: nkt.linear(x, w, residual=r), lambda x, w, r: x @ w.T + r
    check(mesh, *pair, tensors, [[Shard(2)], [Shard(1)], [WHOLE]])
    check(mesh, *pair, tensors, [[Shard(2)], [Shard(1)], [Shard(1)]])
    check(mesh, *pair, tensors, [[WHOLE], [Shard(0)], [WHOLE]], [Shard(2)])
    check(mesh, *pair, tensors, [[Shard(0)], [WHOLE], [Shard(0)]], [Shard(0)])


def quantized():
    """Sharded before or after they are quantized, and cut within a block."""
    mesh, (x, up, down) = line(), random_tensors((5, 140), (300, 140), (140, 300), dtype=BF16)
    places = [Shard(0)], [Shard(1)]
    whole = [nkt.quantize(w, "int8", block=128) for w in (up, down)]
    pairs = zip(whole, places, strict=True)
    before = [distribute_tensor(w, mesh, place, src_data_rank=None) for w, place in pairs]
    after = [nkt.quantize(w, "int8") for w in spread(mesh, (up, down), places)]

    def layers(up, down, x, linear=nkt.linear):
        return linear(linear(x, up), down)

    stock = functools.partial(layers, up.double(), down.double(), linear=nn.functional.linear)
    for weights in (before, after):
        check(mesh, functools.partial(layers, *weights), stock, [x], [[WHOLE]])


def compiled():
    ours, stock = linear_pair("silu")
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    tensors = random_tensors((4, 24), (20, 24), (20,))
    for placements in ([[WHOLE], [Shard(0)], [Shard(0)]], [[Shard(1)], [Shard(1)], [WHOLE]]):
        check(line(), ours, stock, tensors, placements)
    ours, stock = (with_terms(f, "norm_weight", adds_x=True) for f in (nkt.gated_mlp, plain_mlp))
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    placements = [[WHOLE], [Shard(0)], [Shard(0)], [Shard(1)], [WHOLE]]
    check(line(), ours, stock, mlp_tensors((4, 12), 20, "norm_weight"), placements)


def check_ring(own, keep, dtype=torch.float32, **options):
    """This rank's tokens get their part of the whole sequence's output and gradients."""
    length = len(keep)
    *tensors, d_out = random_tensors(
        (1, 2, length, 8), (1, 1, length, 8), (1, 1, length, 4), (1, 2, length, 4), dtype=dtype
    )
    whole = [x.double().requires_grad_() for x in tensors]
    expected = plain_attention(*whole, keep, softcap=options.get("softcap"))[0]
    expected.backward(d_out.double())
    shards = [x[:, :, own].requires_grad_() for x in tensors]
    out = nkt.ring_attention(*shards, **options)
    out.backward(d_out[:, :, own])
    assert out.dtype == dtype
    assert_close(out, expected[:, :, own])
    for shard, x in zip(shards, whole, strict=True):
        assert_close(shard.grad, x.grad[:, :, own])


def ring():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    uneven = torch.arange(150).split([140, 10] if ranks == 2 else [7, 0, 133, 10])[rank]
    zigzag = nkt.zigzag_positions(150, rank, ranks)
    check_ring(uneven, torch.ones(150, 150, dtype=torch.bool))
    check_ring(uneven, causal_window(150, 150, 20), window=20, softcap=2.0)
    check_ring(zigzag, causal_window(150, 150), torch.bfloat16, causal=True, zigzag=True)
    tensors = random_tensors((1, 2, 13, 8), (1, 2, 30, 8), (1, 2, 30, 8))
    check(line(), *causal_pair(nkt.ring_attention), tensors, [[Shard(2)]] * 3)

    # Every score is -1e9, where an lse has no bits left for the count of keys.
    v = uneven.float().reshape(1, 1, -1, 1).requires_grad_()
    out = nkt.ring_attention(torch.ones_like(v), torch.full_like(v, -1e9), v)
    out.sum().backward()
    torch.testing.assert_close(out, torch.full_like(v, 74.5))
    torch.testing.assert_close(v.grad, torch.ones_like(v))

    x = torch.ones(1, 1 + rank, 4, 8)
    with pytest.raises(ValueError, match="only their numbers of tokens may differ"):
        nkt.ring_attention(x, x, x)
    with pytest.raises(ValueError, match="zigzag_positions"):
        nkt.ring_attention(*[torch.ones(1, 1, 1 + 3 * rank, 8)] * 3, zigzag=True)
    with pytest.raises(ValueError, match=r"Shard\(2\)"):
        nkt.ring_attention(*spread(line(), tensors, [[WHOLE]] * 3))


def grouped():
    sizes, mesh = torch.tensor([9, 0, 4]), line()
    (spread_sizes,) = spread(mesh, [sizes], [[WHOLE]])
    pair = (
        lambda a, b: nkt.grouped_matmul(a, b, spread_sizes, out_dtype=torch.float32),
        lambda a, b: plain_grouped_matmul(a, b, sizes),
    )
    tensors = random_tensors((16, 8), (3, 8, 12))
    check(mesh, *pair, tensors, [[WHOLE], [Shard(2)]], [Shard(1)])
    check(mesh, *pair, tensors, [[Shard(1)], [Shard(1)]], [Partial()])
    check(mesh, *pair, tensors, [[Shard(0)], [Shard(0)]])


def cross_entropy():
    """Tokens, classes in uneven shards, or both are shared, and the weight is never gathered."""
    labels = torch.tensor([[3, -100, 0, 30], [16, 7, -100, 15]])
    tensors, rows = random_tensors((2, 4, 8), (31, 8), (31,)), Shard(0)
    layouts = [(line(), [x], [w]) for x, w in itertools.product((WHOLE, Shard(1)), (WHOLE, rows))]
    layouts += [(line(), [WHOLE], [Shard(1)]), (grid(), [rows, WHOLE], [WHOLE, rows])]
    for (mesh, x, w), reduction in zip(layouts, itertools.cycle(("mean", "none", "sum"))):
        options = {"labels": labels, "reduction": reduction, "softcap": 4.0, "label_smoothing": 0.1}
        pair = (
            lambda x, w, bias, f=f, options=options: f(x, w, bias=bias, **options)
            for f in (nkt.linear_cross_entropy, plain_cross_entropy)
        )
        check(mesh, *pair, tensors, [x, w, [rows if p == rows else WHOLE for p in w]])
    shards = spread(line(), tensors[:2], [[WHOLE], [rows]])
    with CommDebugMode() as traffic:
        nkt.linear_cross_entropy(*shards, labels)
    assert traffic.get_total_counts() == 1

    x, weight = (each.bfloat16() for each in tensors[:2])
    codes = nkt.quantize(*spread(line(), [weight], [[rows]]), "int8")
    (shard,) = spread(line(), [x.requires_grad_()], [[WHOLE]])
    stock = functools.partial(plain_cross_entropy, weight=weight.double(), labels=labels)
    loss, (expected, dx) = (
        nkt.linear_cross_entropy(shard, codes, labels),
        value_and_gradients(stock, [x.double()]),
    )
    assert_close(loss.full_tensor(), expected, BF16)
    assert_close(torch.autograd.grad(-1.5 * loss, shard)[0].full_tensor(), dx)

    def z_loss(x, weight):
        return sum(nkt.linear_cross_entropy(x, weight, labels, reduction="none", return_lse=True))

    def stock_z_loss(x, weight):
        return plain_cross_entropy(x, weight, labels, reduction="none") + (x @ weight.T).logsumexp(
            -1
        )

    for of_x, of_weight in (([rows, WHOLE], [rows, rows]), ([rows, Shard(1)], [WHOLE, rows])):
        check(grid(), z_loss, stock_z_loss, tensors[:2], [of_x, of_weight])
    few = [tensors[0], tensors[1][:3]]  # The last device has no class.
    pair = (
        functools.partial(f, labels=labels % 3)
        for f in (nkt.linear_cross_entropy, plain_cross_entropy)
    )
    check(line(), *pair, few, [[WHOLE], [rows]])


def death():
    """The last rank dies between forward and backward, while the others wait for its keys."""
    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    out = nkt.ring_attention(x, x, x)
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(7)
    out.sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=10))
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"passed {name}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
