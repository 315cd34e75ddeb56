"""nki-library's attention kernels against their own PyTorch references."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nki_kernels as nk

torch = pytest.importorskip("torch")

# AWS's kernels do some things that are only reported to be unsafe.
pytestmark = [
    pytest.mark.simulator_only,
    pytest.mark.filterwarnings("ignore::nki_kernels.errors.KernelWarning"),
]


def normal(seed, *shape, dtype=bfloat16, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def to_torch(arguments):
    def convert(value):
        if not isinstance(value, np.ndarray):
            return value
        return torch.from_numpy(value.astype(np.int32 if value.dtype.kind in "iu" else np.float32))

    return {name: convert(value) for name, value in arguments.items()}


def assert_agrees(actual, expected):
    """To bfloat16's precision: the kernels round their probabilities to it."""
    expected = expected.float().numpy().reshape(actual.shape)
    np.testing.assert_allclose(
        actual.astype(np.float32), expected, rtol=0, atol=0.015 * np.abs(expected).max()
    )


def prefill(heads=2, kv_heads=2, length=512, keys=None, dim=128, **options):
    keys = keys or length
    q, k = normal(1, heads, length, dim, scale=dim**-0.5), normal(2, kv_heads, keys, dim)
    return {
        "q": q if options.get("tp_q", True) else q.transpose(0, 2, 1),
        "k": k if options.get("tp_k", False) else k.transpose(0, 2, 1),
        "v": normal(3, kv_heads, keys, dim),
        **options,
    }


SEGMENTS = np.repeat([[0, 200], [200, 512]], [200, 312], axis=0).astype(np.float32)
PREFILL = {
    "causal": lambda: prefill(),
    "full": lambda: prefill(causal_mask=False, scale=0.5, keys=1024),
    "grouped": lambda: prefill(heads=4, kv_heads=1, dim=64, tp_k=True),
    "one head": lambda: prefill(heads=1, kv_heads=1, length=1024),
    "ragged": lambda: prefill(heads=3, kv_heads=3, length=300, dim=80),
    "transposed": lambda: prefill(tp_q=False, tp_out=True),
    "window": lambda: prefill(length=1024, sliding_window=200),
    "sink": lambda: prefill(sink=normal(4, 2, 1, dtype=np.float32)),
    "statistics": lambda: prefill(cache_softmax=True),
    "packed": lambda: prefill(bound_min=SEGMENTS[:, :1], bound_max=SEGMENTS[:, 1:]),
    "long keys": lambda: prefill(length=128, keys=12288, causal_mask=False),
    "prefix": lambda: prefill(
        k_prior=normal(5, 2, 128, 512),
        v_prior=normal(6, 2, 512, 128),
        prior_used_len=np.array([300], np.int32),
    ),
    "context parallel": lambda: prefill(
        keys=1024, global_cp_deg=2, cp_offset=np.array([[512]], np.int32)
    ),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("case", PREFILL)
def test_attention_cte(attention_kernel, attention_module, lnc, case):
    arguments = PREFILL[case]()
    actual = attention_kernel("attention_cte")(**arguments)
    reference = attention_module("attention_cte_torch").attention_cte_torch_ref
    expected = reference(**to_torch(arguments))
    if not isinstance(actual, tuple):
        actual, expected = (actual,), (expected,)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_agrees(ours, theirs)


BACKWARD = {
    "full": {},
    "causal": {"use_causal_mask": True},
    "grouped": {"use_causal_mask": True, "heads": 4, "dim": 64},
    "window": {"use_causal_mask": True, "sliding_window": 200},
    "sinks": {"use_causal_mask": True, "sinks_ref": normal(7, 1, 2)},
    "packed": {"bound_min": SEGMENTS[:, 0], "bound_max": SEGMENTS[:, 1]},
}


@pytest.mark.parametrize("case", BACKWARD)
def test_attention_bwd(attention_kernel, attention_module, lnc, case):
    reference = attention_module("attention_bwd_torch")
    options = {"use_causal_mask": False, "mixed_precision": True} | BACKWARD[case]
    heads, dim = options.pop("heads", 2), options.pop("dim", 128)
    q, k, v, dy = (normal(i, 1, n, dim, 512) for i, n in enumerate((heads, 2, 2, heads)))
    forward = {name.removesuffix("_ref"): value for name, value in options.items()}
    out, lse, _ = reference.compute_o_lse(**to_torch({"q": q, "k": k, "v": v} | forward))
    arguments = {"q_ref": q, "k_ref": k, "v_ref": v, "dy_ref": dy} | options
    arguments |= {"o_ref": out.numpy().astype(bfloat16), "lse_ref": lse.numpy()}
    actual = attention_kernel("attention_bwd")(**arguments)
    expected = reference.attention_bwd_torch_ref(**to_torch(arguments))
    for ours, theirs in zip(actual, expected.values(), strict=True):
        assert_agrees(ours, theirs)


PAGED = {"block_len": 16, "tp_k_prior": True, "strided_mm1": False}
DECODE = {
    "flat": {},
    "unstrided": {"strided_mm1": False, "tp_k_prior": True, "s_active": 1, "d_head": 64},
    "sharded by batch": {"bs": 8, "q_head": 8, "s_active": 4, "curr_sprior": 512},
    "mask from positions": {"use_pos_id": True},
    "rope": {"use_pos_id": True, "fuse_rope": True, "qk_in_sb": False},
    "sink": {"sink": True},
    "long cache": {"bs": 1, "curr_sprior": 20480},
    "paged": PAGED | {"curr_sprior": 4096},
    "paged, mask from positions": PAGED | {"curr_sprior": 2048, "use_pos_id": True},
}


def decode_arguments(cfg, lnc, masks):
    batch, heads, new, cached, dim = cfg.bs, cfg.q_head, cfg.s_active, cfg.curr_sprior, cfg.d_head
    lengths = cached * 3 // 4 + 5 * np.arange(batch)
    in_sbuf = cfg.qk_in_sb
    q_shape = (dim, batch * heads * new) if in_sbuf else (batch, heads, new, dim)
    v_shape = (batch, 1, cached, dim)
    if cfg.block_len:
        v_shape = (batch * cached // cfg.block_len, cfg.block_len, dim)
    arguments = {
        "q": normal(8, *q_shape, scale=1 if cfg.fuse_rope else dim**-0.5),
        "k_active": normal(9, dim, batch * new) if in_sbuf else normal(10, batch, 1, new, dim),
        "v_active": normal(11, batch, 1, new, dim),
        "k_prior": normal(12, *v_shape) if cfg.tp_k_prior else normal(13, batch, 1, dim, cached),
        "v_prior": normal(14, *v_shape),
    }
    if cfg.use_pos_id:
        mask = np.broadcast_to(np.tri(new).T[:, None, None], (new, batch, heads, new))
        arguments["rope_pos_ids"] = np.repeat(lengths[:, None], new, axis=1).astype(np.float32)
    else:
        mask = masks.build_full_attention_mask(
            torch.tensor(lengths), batch, heads, new, cached, lnc, cfg.block_len, True, True
        ).numpy()
    if cfg.fuse_rope:
        arguments["inv_freqs"] = np.geomspace(1, 1e-4, dim // 2, dtype=np.float32)[:, None]
    if cfg.block_len:
        pages = np.random.default_rng(0).permutation(v_shape[0])
        arguments["active_blocks_table"] = pages.reshape(batch, -1).astype(np.uint32)
    return arguments | {"mask": mask.astype(np.uint8)}


@pytest.mark.parametrize("case", DECODE)
def test_attention_tkg(library, attention_module, monkeypatch, lnc, case):
    fields = {"bs": 2, "q_head": 4, "s_active": 2, "curr_sprior": 1024, "d_head": 128}
    fields |= {"qk_in_sb": True} | DECODE[case]
    sink = (
        {"sink": normal(15, fields["q_head"], 1, dtype=np.float32)} if fields.pop("sink", 0) else {}
    )
    fields["full_sprior"] = fields["curr_sprior"]
    cfg = attention_module("attention_tkg_utils").AttnTKGConfig(**fields)
    arguments = decode_arguments(cfg, lnc, attention_module("gen_mask_tkg_torch")) | sink

    monkeypatch.syspath_prepend(library)
    actual = nk.load(f"{Path(__file__).parents[2] / 'bench/tkg_entry.py'}:decode")(
        cfg=cfg, **arguments
    )

    reference = attention_module("attention_tkg_torch").attention_tkg_torch_ref[lnc]
    expected, _ = reference(out=torch.zeros(actual.shape), cfg=cfg, sbm=None, **to_torch(arguments))
    assert_agrees(actual, expected)
