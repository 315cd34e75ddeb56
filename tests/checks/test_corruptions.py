"""The check passes a right result and notices a wrong one, even where it allows a chip's errors.

Results come from the references, so no kernel runs. A corruption is given the right results and the
arguments, and returns what a kernel with that fault would.
"""

import functools

import numpy as np
import pytest

from nki_kernels import Quantized
from nki_kernels.cli import jobs
from nki_kernels.cli.catalogue import CASES
from nki_kernels.cli.checking import as_results, check, formula
from nki_kernels.ops.registry import OPS
from nki_kernels.sim.inexact import chip_errors
from tests.attention.helpers import BF16
from tests.checks.cases import Random, RandomQuantized
from tests.checks.helpers import assert_agrees, result_dtypes
from tests.cli.running import run
from tests.decode.helpers import step
from tests.qkv.helpers import EVERY_TERM, qkv_arguments


def normal(*shape, dtype="bfloat16", seed=0):
    return Random(shape, dtype).make((seed, *shape)).copy()


def exact(op, arguments):
    return [np.array(result) for result in as_results(formula(op)(**arguments))]


def changed(*results, at=..., times=1, plus=0):
    """Some elements of the results with these numbers are off."""

    def corrupt(_op, _arguments, right):
        for index in results:
            right[index][at] = right[index][at] * times + plus
        return right

    return corrupt


def as_if(only=None, **changes):
    """The results, or only one, are those of other arguments. A function changes an argument."""

    def corrupt(op, arguments, right):
        new = {name: x(arguments[name]) if callable(x) else x for name, x in changes.items()}
        wrong = exact(op, arguments | new)
        return wrong if only is None else [*right[:only], wrong[only], *right[only + 1 :]]

    return corrupt


def appended(dtype, **options):
    cache, new = normal(2, 2, 8, 16, dtype=dtype), normal(2, 2, 3, 16)
    return {"k_cache": cache, "v_cache": cache, "k": new, "v": new, "positions": [3, 0]} | options


def zeroed(at):
    def change(array):
        array = array.copy()
        array[at] = 0
        return array

    return change


def through(dtype):
    return lambda array: array.astype(dtype).astype(array.dtype)


def truncated(_op, _arguments, right):
    """To bfloat16, and not rounded."""
    return [(right[0].astype("f4").view("u4") & 0xFFFF0000).view("f4"), *right[1:]]


def summed_in_16_bits(op, arguments, _right):
    a, b, halves = arguments["a"], arguments["b"], (slice(256), slice(256, None))
    return [sum(exact(op, {"a": a[:, ks], "b": b[ks]})[0].astype(BF16) for ks in halves)]


def sum_misses_a_block(op, arguments, right):
    right[0][:, :4096] = exact(op, {name: x[:, :4096] for name, x in arguments.items()})[0]
    return right


def last_edge_off_by_one(op, arguments, right):
    last = {"q": arguments["q"][:, :, -128:], "window": (None, -1)}
    right[0][:, :, -128:] = exact(op, arguments | last)[0]
    return right


def forward(heads, kv_heads, length, dtype="bfloat16", **options):
    k, v = (normal(1, kv_heads, length, 64, dtype=dtype, seed=seed) for seed in (1, 2))
    return {"q": normal(1, heads, length, 64, dtype=dtype), "k": k, "v": v} | options


def backward(arguments, **options):
    out, lse = exact("attention", arguments | {"return_lse": True})
    q = arguments["q"]
    upstream = {"out": out.astype(q.dtype), "lse": lse.astype("f4")}
    return arguments | upstream | {"d_out": normal(*q.shape, dtype=q.dtype.name, seed=3)} | options


def one_large_channel():
    arguments = forward(2, 2, 512)
    arguments["v"][0, 0, :, 5] *= BF16(200)
    return arguments


def padded_rows(dtype="float32"):
    bias = np.where(np.arange(512)[:, None] % 64 == 9, -1e9, np.zeros(512)).astype("f4")
    return forward(1, 1, 512, dtype, bias=bias)


def equal_keys():
    zeros, v = np.zeros((1, 1, 3, 1), "f4"), np.arange(3, dtype="f4").reshape(1, 1, 3, 1)
    return {"q": zeros, "k": zeros, "v": v, "bias": np.full((3, 3), -1e9, "f4")}


def every_option(dtype="bfloat16"):
    terms = {"bias": normal(4, 1, 150, dtype="float32"), "sinks": normal(4) + BF16(2)}
    return forward(4, 2, 150, dtype, window=100, softcap=8.0, **terms)


def paged():
    arrays, table = step([2048, 700], 2048, 2, 64, page_size=16, heads=4, kv_heads=2)
    named = dict(zip(("q", "k_cache", "v_cache", "lengths"), arrays, strict=True))
    return named | table | {"sinks": normal(4) + BF16(4), "return_lse": True}


def packed():
    q, k, v = normal(700, 4, 64), normal(900, 2, 64), normal(900, 2, 64)[::-1]
    bounds = {"cu_seqlens_q": np.array([0, 600, 690]), "cu_seqlens_k": np.array([0, 600, 900])}
    return {"q": q, "k": k, "v": v} | bounds | {"causal": True, "return_lse": True}


def packed_gradients():
    arguments = packed() | {"sinks": normal(4) + BF16(4)}
    out, lse = exact("varlen_attention", arguments)
    del arguments["return_lse"]
    upstream = {"out": out.astype(BF16), "lse": lse.astype("f4")}
    return arguments | upstream | {"d_out": normal(700, 4, 64, seed=3)}


def softmax_gradient():
    (out,) = exact("softmax", {"x": 3 * normal(2, 5000)})
    return {"out": out.astype(BF16), "d_out": normal(2, 5000, seed=1)}


def normed(dtype="bfloat16", **options):
    return {"x": normal(40, 300, dtype=dtype), "weight": normal(300, dtype=dtype)} | options


def projected(dtype):
    return qkv_arguments((2, 9, 256), 4, 2, 32, *EVERY_TERM, rotary=16, dtype=dtype)


def rotated(name, dtype="bfloat16"):
    cos, sin = (normal(2, 9, 32, dtype=dtype, seed=seed) for seed in (1, 2))
    return {name: normal(2, 3, 9, 48), "cos": cos, "sin": sin}


def routed(**options):
    return {"logits": 2 * normal(40, 16, dtype="float32")} | options


def mixture(*upstream):
    shapes = {"x": (30, 40), "w_gate_up": (4, 48, 40), "w_down": (4, 40, 24), "down_bias": (4, 40)}
    shapes |= {"expert_weights": (30, 2)} | dict(
        zip(("gate", "up", "d_out"), upstream, strict=False)
    )
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return arrays | {"expert_ids": np.arange(60).reshape(30, 2) % 5, "limit": 2.0}


def grouped(**arguments):
    return {"group_sizes": [30, 0, 25]} | {name: normal(*x) for name, x in arguments.items()}


def classified(**options):
    labels = np.where(np.arange(40) % 9 == 4, -100, np.arange(40) * 17)
    arguments = {"x": normal(40, 30), "weight": normal(700, 30) * BF16(0.25), "labels": labels}
    return arguments | {"bias": normal(700), "softcap": 9.0, "label_smoothing": 0.1} | options


def loss_gradient():
    _, lse = exact("linear_cross_entropy", classified(return_lse=True))
    return classified(lse=lse.astype("f4"), d_out=normal(40, dtype="float32"))


def product(dtype="bfloat16", **options):
    return {"a": normal(64, 512, dtype=dtype), "b": normal(512, 96, dtype=dtype)} | options


def quantized(block):
    b = RandomQuantized((256, 512), "bfloat16", block=block).make(0)
    return {"a": normal(8, 512), "b": b, "transpose_b": True, "out_dtype": "float32"}


def with_scales(change, name="b"):
    return as_if(**{name: lambda b: Quantized.of(b.codes, change(b.scales), b.format)})


def first_scale(name):
    """The first block's scale serves all the blocks of its rows."""
    return with_scales(lambda scales: scales[..., :1] + 0 * scales, name)


def next_scale(name):
    return with_scales(lambda scales: np.roll(scales, 1, -2), name)


def verified(name):
    """The arguments of a case of `verify`."""
    return next(case for case in CASES if case.name == name).values


def mlp(dtype="bfloat16", **terms):
    shapes = {"x": (9, 32), "w_gate": (40, 32), "w_up": (40, 32), "w_down": (32, 40)} | terms
    made = {n: normal(*shape, dtype=dtype, seed=i) for i, (n, shape) in enumerate(shapes.items())}
    return {name: x / x.dtype.type(4) if "w_" in name else x for name, x in made.items()}


def wide_mlp():
    shapes = {"w_gate": (1024, 512), "w_up": (1024, 512), "w_down": (512, 1024)}
    arguments = mlp(x=(9, 512), norm_weight=(512,), **shapes)
    return arguments | {name: arguments[name] / BF16(8) for name in shapes}


def mlp_gradient():
    return mlp(gate=(40, 9), up=(40, 9), d_out=(9, 32), up_bias=(40,)) | {"limit": 1.0}


def gating(*names):
    return {name: normal(500, seed=seed) for seed, name in enumerate(names)} | {"limit": 1.0}


LAST_ROW, LAST_KEY = np.s_[..., -1, :], np.s_[:, :, -1]
ROWS = normal(1, 4, 150, dtype="float32")
EPILOGUE = {"scale": 0.05, "bias": normal(96, dtype="float32"), "activation": "gelu"}
CHAIN = {"a": normal(20, 64), "b0": normal(64, 200), "b1": normal(200, 30), "activation": "tanh"}
SLOPE = {"x": normal(500, dtype="float32"), "d_out": normal(500, dtype="float32", seed=1)}

CORRUPTIONS = {
    ("matmul", "scales of channels", lambda: quantized(None)): {
        "the scales in bfloat16": with_scales(through(BF16)),
        "the next channel's scale": next_scale("b"),
    },
    ("matmul", "scales of blocks", lambda: quantized(128)): {
        "the first block's scale for all of K": with_scales(lambda scales: scales[:, [0] * 4]),
        "the last block's scale 10% off": with_scales(lambda scales: scales * [1, 1, 1, 1.1]),
    },
    ("attention", "long and causal", lambda: forward(1, 1, 4096, causal=True)): {
        "the last half times 1.1": changed(0, at=np.s_[:, :, 2048:], times=1.1),
        "the last tile's edge off by one": last_edge_off_by_one,
    },
    ("attention", "one large channel", one_large_channel): {
        "the other head all zeros": changed(0, at=np.s_[:, 1], times=0),
        "the next channel times 1.1": changed(0, at=np.s_[:, 0, :, 6], times=1.1),
    },
    ("attention", "padded rows", padded_rows): {
        "all halved": changed(0, times=0.5),
        "a row beside them times 1.01": changed(0, at=np.s_[:, :, 10], times=1.01),
    },
    ("attention", "equal keys", equal_keys): {"parts merged alike": changed(0, times=1.25)},
    ("attention", "float32", lambda: forward(1, 1, 150, "float32", causal=True)): {
        "q in bfloat16": as_if(q=through(BF16)),
        "v in bfloat16": as_if(v=through(BF16)),
    },
    ("attention", "every option", lambda: every_option() | {"return_lse": True}): {
        "the window one longer": as_if(window=101),
        "no softcap": as_if(softcap=None),
        "the scale 1% off": as_if(scale=0.12625),
        "the sinks left out of out": as_if(0, sinks=None),
        "the sinks left out of lse": as_if(1, sinks=None),
        "another head's bias": as_if(bias=lambda bias: bias[[0, 1, 2, 2]]),
        "the last key's value missing": as_if(v=zeroed(LAST_KEY)),
        "one lse 0.01 off": changed(1, at=(0, 3, 149), plus=0.01),
        "one NaN": changed(0, at=(0, 3, 149, 63), plus=np.nan),
    },
    ("attention", "empty rows", lambda: forward(1, 1, 8, mask=np.arange(8)[:, None] < 7)): {
        "not quite zeros": changed(0, at=LAST_ROW, plus=1e-20),
    },
    ("attention_backward", "long", lambda: backward(forward(1, 1, 2048, causal=True))): {
        "dk and dv of the last keys zeroed": changed(1, 2, at=np.s_[:, :, -32:], times=0),
        "the last rows of dq times 1.1": changed(0, at=np.s_[:, :, -128:], times=1.1),
    },
    ("attention_backward", "padded rows", lambda: backward(padded_rows())): {
        "dk halved": changed(1, times=0.5),
        "dv halved": changed(2, times=0.5),
        "not renormalized": as_if(renormalize=False),
    },
    ("attention_backward", "from scratch", lambda: backward(every_option(), out=None, lse=None)): {
        "the last dk zeroed": changed(1, at=LAST_KEY, times=0),
    },
    ("attention_backward", "every option", lambda: backward(every_option(), d_lse=ROWS)): {
        "the last dk zeroed": changed(1, at=LAST_KEY, times=0),
        "the last dv times 1.1": changed(2, at=LAST_KEY, times=1.1),
        "the last dbias zeroed": changed(3, at=np.s_[..., -1], times=0),
        "dsinks times 1.05": changed(4, times=1.05),
        "no d_lse": as_if(d_lse=None),
        "no delta": as_if(out=zeroed(...)),
        "a head of a group missing from dk": as_if(1, d_out=zeroed(np.s_[:, 1])),
        "the window one shorter": as_if(window=99),
    },
    ("attention_backward", "float32", lambda: backward(every_option("float32"))): {
        "dq and dk all zeros": changed(0, 1, times=0),
        "d_out in bfloat16": as_if(d_out=through(BF16)),
    },
    ("varlen_attention_backward", "packed", packed_gradients): {
        "a key of the sequence before": as_if(cu_seqlens_k=lambda cu: cu - [0, 1, 0]),
        "dk without a sequence's first chunk": as_if(1, d_out=zeroed(np.s_[:88])),
        "a spare row of dq that isn't zero": changed(0, at=-1, plus=1e-3),
        "dv of a head times 1.1": changed(2, at=np.s_[:, 1], times=1.1),
        "dsinks of one sequence": as_if(3, d_out=zeroed(np.s_[:600])),
    },
    ("varlen_attention", "packed", packed): {
        "a key of the sequence before": as_if(cu_seqlens_k=lambda cu: cu - [0, 1, 0]),
        "the last key missing": as_if(cu_seqlens_k=lambda cu: cu - [0, 0, 1]),
        "a spare row that isn't zero": changed(0, at=-1, plus=1e-3),
        "a head times 1.1": changed(0, at=np.s_[:, 3], times=1.1),
    },
    ("decode_attention", "paged", paged): {
        "one key too few": as_if(0, lengths=lambda lengths: lengths - [0, 1]),
        "a page read twice": as_if(block_table=lambda table: table[:, [0, 0, *range(2, 128)]]),
        "no sinks": as_if(sinks=None),
        "a head times 1.1": changed(0, at=(0, 3), times=1.1),
        "lse in base 2": changed(1, times=np.log2(np.e)),
    },
    ("matmul", "bfloat16", product): {
        "one product missing": as_if(a=zeroed((63, 511))),
        "truncated": truncated,
        "partial sums rounded": summed_in_16_bits,
    },
    ("matmul", "float32", lambda: product("float32")): {
        "multiplied in float16": as_if(compute_dtype="float16"),
    },
    ("matmul", "fp8", lambda: product("float8_e4m3")): {"a short K": as_if(b=zeroed(-1))},
    ("matmul", "int8", lambda: product("int8")): {"one off": changed(0, at=(5, 5), plus=1)},
    ("matmul", "saturated", lambda: product("int8", activation="tanh")): {
        "a sign lost": changed(0, at=(5, 5), times=-1),
    },
    ("matmul", "overflow", lambda: product("float16", bias=np.full(96, 1e5, "f4"))): {
        "zeros for infinities": changed(0, times=0),
    },
    ("matmul", "epilogue", lambda: product("float32", **EPILOGUE)): {
        "the other gelu": as_if(activation="gelu_tanh"),
        "the bias twice": as_if(bias=lambda bias: 2 * bias),
        "the bias in bfloat16": as_if(bias=through(BF16)),
    },
    ("matmul_chain", "bfloat16", lambda: CHAIN): {
        "a column of the middle missing": as_if(b1=zeroed(-1)),
        "another activation": as_if(activation="sigmoid"),
        "the last row times 1.05": changed(0, at=LAST_ROW, times=1.05),
    },
    ("gated_mlp", "bfloat16", lambda: mlp(norm_weight=(32,), residual=(9, 32), down_bias=(32,))): {
        "a column of the middle missing": as_if(w_up=zeroed(-1)),
        "the residual twice": as_if(residual=lambda residual: residual + residual),
        "no bias": as_if(down_bias=None),
        "an offset in the norm": as_if(norm_offset=0.1),
        "another activation": as_if(activation="gelu"),
    },
    ("gated_mlp", "a wide layer", wide_mlp): {
        "a token times 1.03": changed(0, at=LAST_ROW, times=1.03),
        "a column of the middle missing": as_if(w_up=zeroed(-1)),
        "a column of x missing from the gate": as_if(w_gate=zeroed(np.s_[:, -1])),
        "an offset in the norm": as_if(norm_offset=0.02),
    },
    ("gated_mlp", "8-bit", verified("gated_mlp/8-bit-narrow")): {
        "the first block's scale for all of K": first_scale("w_up"),
        "all times 1.1": changed(0, times=1.1),
    },
    ("gated_mlp_backward", "8-bit", verified("gated_mlp_backward/8-bit-narrow")): {
        "the first block's scale for all of the middle": first_scale("w_down"),
        "dx times 1.1": changed(0, times=1.1),
    },
    ("moe", "8-bit", verified("moe/8-bit")): {"the next channel's scale": next_scale("w_down")},
    ("moe_backward", "8-bit", verified("moe_backward/8-bit")): {
        "the next channel's scale": next_scale("w_down"),
    },
    ("qkv_projection", "8-bit", verified("qkv_projection/in-8-bits")): {
        "the next channel's scale": next_scale("wk"),
    },
    ("grouped_matmul", "8-bit", verified("grouped_matmul/fp8")): {
        "the next channel's scale": next_scale("b"),
    },
    ("linear_cross_entropy", "8-bit", verified("linear_cross_entropy/fp8")): {
        "the next channel's scale": next_scale("weight"),
    },
    ("linear_cross_entropy_backward", "8-bit", verified("linear_cross_entropy_backward/fp8")): {
        "the next channel's scale in dx": next_scale("weight"),
    },
    ("decode_attention", "fp8", verified("decode_attention/fp8-nhd")): {
        "the keys' scale 10% off": as_if(k_scale=lambda scale: 1.1 * np.asarray(scale)),
        "the values' scale 10% off": as_if(v_scale=lambda scale: 1.1 * np.asarray(scale)),
    },
    ("decode_attention", "drafts", verified("decode_attention/drafts-mask")): {
        "a key before the start": as_if(starts=lambda starts: starts // 2),
        "the mask a key late": as_if(mask=lambda mask: np.roll(mask, 1, -1)),
    },
    ("varlen_attention", "fp8 pages", verified("varlen_attention/paged-fp8")): {
        "the keys' scale 10% off": as_if(k_scale=0.275),
        "the other sequence's pages": as_if(block_table=lambda table: table[::-1] % table.size),
    },
    ("varlen_attention", "dropout", verified("varlen_attention/dropout")): {
        "another seed": as_if(seed=2),
    },
    ("varlen_attention_backward", "dropout", verified("varlen_attention_backward/dropout")): {
        "another seed in dk": as_if(1, seed=2),
    },
    ("attention", "dropout", verified("attention/dropout")): {
        "another seed": as_if(seed=2),
        "the kept weights not scaled up": changed(0, times=0.9),
    },
    ("attention_backward", "dropout", verified("attention_backward/dropout")): {
        "another seed in dq": as_if(0, seed=2),
        "dv not scaled up": changed(2, times=0.9),
    },
    ("attention", "padded", verified("attention/skipped-padding")): {
        "a pad token seen": as_if(key_spans=[149, 390]),
        "the queries one late": as_if(query_offset=[101]),
    },
    ("gated_mlp", "float32", lambda: mlp("float32") | {"activation": "gelu", "save": True}): {
        "x in float16": as_if(0, x=through(np.float16)),
        "a limit": as_if(limit=4.0),
        "the saved up 0.1% off": changed(2, times=1.001),
    },
    ("gated_mlp_backward", "bfloat16", mlp_gradient): {
        "the path through up missing from dx": as_if(0, w_up=zeroed(...)),
        "a token missing from dw_gate": as_if(1, x=zeroed(-1)),
        "no limit in dw_up": as_if(2, limit=None),
        "dw_down times 1.03": changed(3, times=1.03),
        "a token missing from the bias": as_if(4, d_out=zeroed(-1)),
    },
    ("gated_activation", "bfloat16", lambda: gating("gate", "up")): {
        "truncated": truncated,
        "no limit": as_if(limit=None),
        "alpha 2% off": as_if(alpha=1.02),
    },
    ("gated_activation_backward", "bfloat16", lambda: gating("gate", "up", "d_out")): {
        "truncated": truncated,
        "no limit in dgate": as_if(0, limit=None),
        "no limit in dup": as_if(1, limit=None),
    },
    ("grouped_matmul", "bias", lambda: grouped(a=(60, 200), b=(3, 200, 20), bias=(3, 20))): {
        "a row in the wrong group": as_if(group_sizes=[29, 0, 26]),
        "the idle group's bias": as_if(bias=lambda bias: bias[[0, 1, 1]]),
        "a spare row not quite zeros": changed(0, at=LAST_ROW, plus=1e-20),
        "truncated": truncated,
    },
    ("route", "softmax", lambda: routed(top_k=3)): {
        "not normalized": as_if(normalize=False),
        "logits in bfloat16": as_if(0, logits=through(BF16)),
        "another expert": changed(1, at=(39, 2), plus=1),
    },
    (
        "route",
        "groups",
        lambda: routed(top_k=3, scoring="sigmoid", bias=normal(16), groups=4, top_groups=2),
    ): {
        "no bias": as_if(bias=None),
        "every group": as_if(top_groups=4),
    },
    (
        "route_backward",
        "softmax",
        lambda: routed(ids=np.tile([3, 5], (40, 1)), d_weights=normal(40, 2)),
    ): {
        "over all experts": as_if(normalize=False),
        "the scale 0.1% off": as_if(scale=1.001),
    },
    ("moe", "bfloat16", mixture): {
        "a pair dropped": as_if(expert_weights=zeroed((28, 1))),
        "a skipped id clamped": as_if(expert_ids=lambda ids: ids.clip(0, 3)),
        "an inner column missing": as_if(w_down=zeroed(np.s_[2, :, -1])),
        "no limit": as_if(limit=None),
    },
    ("moe_backward", "bfloat16", lambda: mixture((30, 2, 24), (30, 2, 24), (30, 40))): {
        "a pair missing from dx": as_if(0, expert_weights=zeroed((28, 1))),
        "a token missing from dw_gate_up": as_if(1, x=zeroed(28)),
        "a token missing from dw_down": as_if(2, d_out=zeroed(28)),
        "the bias left out of dexpert_weights": as_if(3, down_bias=zeroed(...)),
        "ddown_bias times 1.05": changed(4, times=1.05),
    },
    ("grouped_outer", "bfloat16", lambda: grouped(left=(60, 30), right=(60, 20))): {
        "a spare row counted": as_if(group_sizes=[30, 0, 26]),
        "the idle group not quite zeros": changed(0, at=1, plus=1e-20),
        "truncated": truncated,
    },
    ("linear_cross_entropy", "every option", lambda: classified(return_lse=True)): {
        "a class missing from the sum": changed(0, 1, at=0, plus=-1 / 700),
        "the label's neighbour": as_if(labels=lambda labels: labels + (labels == 17)),
        "an ignored token not quite zero": changed(0, at=4, plus=1e-20),
        "the softcap 1% off": as_if(softcap=9.09),
        "the smoothing 1% off": as_if(label_smoothing=0.101),
        "truncated": truncated,
    },
    ("linear_cross_entropy_backward", "every option", loss_gradient): {
        "one upstream gradient for all": as_if(0, d_out=lambda d_out: d_out[:1]),
        "a token missing from dweight": as_if(1, d_out=zeroed(-1)),
        "no smoothing in dbias": as_if(2, label_smoothing=0.0),
        "an ignored row not quite zeros": changed(0, at=4, plus=1e-20),
        "the last classes of dweight times 1.05": changed(1, at=np.s_[-20:], times=1.05),
        "no softcap": as_if(softcap=None),
    },
    ("softmax", "bfloat16", lambda: {"x": 4 * normal(5, 3000)}): {
        "truncated": truncated,
        "a sum 1% short": changed(0, at=LAST_ROW, times=1.01),
        "small ones flushed": as_if(x=lambda x: np.where(x < -12, -np.inf, x.astype("f4"))),
    },
    ("softmax", "float32", lambda: {"x": normal(2, 1000, dtype="float32")}): {
        "one term missing from the sum": changed(0, times=1.001),
        "x in float16": as_if(x=through(np.float16)),
    },
    ("softmax_backward", "bfloat16", softmax_gradient): {
        "a sum that misses a block": sum_misses_a_block,
        "truncated": truncated,
    },
    ("rms_norm", "bfloat16", lambda: normed(offset=1.0)): {
        "truncated": truncated,
        "no offset": as_if(offset=0.0),
        "1 + weight rounded": as_if(offset=0.0, weight=lambda weight: weight + BF16(1)),
        "a sum 1% short": changed(0, at=LAST_ROW, times=1.005),
    },
    ("rms_norm", "residual", lambda: normed(residual=normal(40, 300, dtype="float32"))): {
        "no residual in a row": as_if(residual=zeroed(-1)),
        "the residual rounded first": as_if(residual=through(BF16)),
    },
    ("rms_norm", "float32", lambda: normed("float32", eps=1e-4)): {
        "no eps": as_if(eps=0.0),
        "x in float16": as_if(x=through(np.float16)),
    },
    ("rms_norm_backward", "bfloat16", lambda: normed(d_out=normal(40, 300, seed=1))): {
        "truncated": truncated,
        "a row missing from dweight": as_if(1, d_out=zeroed(-1)),
        "an offset in dx": as_if(0, offset=0.01),
        "a column missing from the sums": as_if(0, x=zeroed(np.s_[:, -1])),
    },
    ("rope", "bfloat16", lambda: rotated("x")): {
        "the other pairs": as_if(interleaved=True),
        "the opposite angle": as_if(sin=np.negative),
        "the first sequence's angles": as_if(cos=lambda cos: cos[:1], sin=lambda sin: sin[:1]),
        "a copied column a last place off": changed(0, at=np.s_[..., -1], times=1 + 2**-7),
    },
    ("rope", "float32 tables", lambda: rotated("x", "float32")): {
        "truncated": truncated,
        "cos in bfloat16": as_if(cos=through(BF16)),
    },
    ("rope_backward", "bfloat16", lambda: rotated("d_out")): {
        "the forward angle": as_if(sin=np.negative),
        "the partner's sin": as_if(sin=lambda sin: np.roll(sin, 16, -1)),
    },
    ("append_kv", "bfloat16", lambda: appended("bfloat16")): {
        "a slot late": as_if(positions=[4, 0]),
        "a stray write": changed(1, at=np.s_[0, 0, 0, 0], times=1 + 2**-7),
    },
    ("append_kv", "fp8", lambda: appended("float8_e4m3", k_scale=0.25, v_scale=[0.5, 2])): {
        "the first head's scale": as_if(v_scale=0.5),
        "a step too large": changed(0, at=np.s_[1, :, 0], times=1.125),
    },
    ("swap_heads", "float32", lambda: {"x": normal(2, 3, 3, 8, dtype="float32")}): {
        "nothing swapped": as_if(x=lambda x: x.swapaxes(1, 2)),
        "through bfloat16": as_if(x=through(BF16)),
    },
    ("qkv_projection", "bfloat16", lambda: projected("bfloat16")): {
        "a column missing from the sums": as_if(x=zeroed(np.s_[..., -1])),
        "an offset in the norms": as_if(norm_offset=0.1),
        "no bias in v": as_if(2, v_bias=None),
        "q's norm for k": as_if(1, k_norm_weight=projected("bfloat16")["q_norm_weight"]),
        "the other pairs": as_if(interleaved=True),
        "the first sequence's angles": as_if(cos=lambda cos: cos[:1], sin=lambda sin: sin[:1]),
    },
    ("qkv_projection", "float32", lambda: projected("float32")): {
        "x in bfloat16": as_if(x=through(BF16)),
        "a larger eps": as_if(eps=1e-3),
    },
    ("activation_backward", "gelu", lambda: SLOPE | {"activation": "gelu"}): {
        "the other gelu": as_if(activation="gelu_tanh"),
        "x in bfloat16": as_if(x=through(BF16)),
    },
    ("activation_backward", "relu", lambda: SLOPE | {"activation": "relu"}): {
        "a leak": changed(0, at=SLOPE["x"] < 0, plus=1e-7),
    },
}
"""By the op, the problem's name and a function that makes its arguments."""


def stored(op, arguments, results):
    with np.errstate(over="ignore"):
        pairs = zip(results, result_dtypes(op, arguments), strict=True)
        return tuple(result.astype(dtype) for result, dtype in pairs)


@functools.cache
def solved(op, make):
    arguments = make()
    return arguments, exact(op, arguments)


@pytest.mark.parametrize(
    ("op", "make"), [pytest.param(op, make, id=f"{op}, {name}") for op, name, make in CORRUPTIONS]
)
def test_the_right_result_passes(op, make):
    arguments, right = solved(op, make)
    assert_agrees(op, arguments, stored(op, arguments, right))


@pytest.mark.parametrize(
    ("op", "make", "corrupt"),
    [
        pytest.param(op, make, corrupt, id=f"{op}, {name}, {fault}")
        for (op, name, make), faults in CORRUPTIONS.items()
        for fault, corrupt in faults.items()
    ],
)
def test_a_wrong_result_is_noticed(op, make, corrupt):
    arguments, right = solved(op, make)
    wrong = stored(op, arguments, corrupt(op, arguments, [result.copy() for result in right]))
    with chip_errors(), pytest.raises(AssertionError, match="MISMATCH"):
        assert_agrees(op, arguments, wrong)


@pytest.mark.parametrize(("name", "slot"), [("k_cache", (3, 0, 14)), ("v_cache", (2, 1, 5))])
def test_verify_notices_a_wrong_write_or_a_stray_one_in_a_projections_cache(name, slot):
    (case,) = (case for case in CASES if case.name == "qkv_projection/into-pages")
    values = case.values()
    results = case.function(**values)
    assert case.check(values, results).wrong == 0
    values[name][(*slot, 0)] += BF16(1)
    assert case.check(values, results).wrong == 1


def test_every_op_has_corruptions():
    assert {op for op, _, _ in CORRUPTIONS} == set(OPS)


def test_a_result_of_another_dtype_or_shape_is_noticed():
    x = normal(2, 5)
    (right,) = exact("softmax", {"x": x})
    with pytest.raises(AssertionError, match="dtypes"):
        assert_agrees("softmax", {"x": x}, right.astype("f4"))
    with pytest.raises(RuntimeError, match="shape"):
        assert_agrees("softmax", {"x": x}, right.astype(BF16)[:1])


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("attention --shape 1x2x256x64 --causal", np.s_[0, 1, -1]),
        ("softmax --shape 3x500", np.s_[-1]),
    ],
)
def test_the_commands_notice_too(monkeypatch, command, fault):
    def spoil(op, arguments, results, *rest):
        out = results[0].copy()
        out[fault] *= out.dtype.type(1.1)
        return check(op, arguments, [out, *results[1:]], *rest)

    monkeypatch.setattr(jobs, "check", spoil)
    finished = run(command)
    assert finished.status == 1
    assert "MISMATCH" in finished.out
