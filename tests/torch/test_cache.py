"""KV caches of tensors: written in place, also compiled and profiled."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_close, random_tensors, value_and_gradients


def write(k_cache, v_cache, k, positions):
    nkt.append_kv(k_cache[:, :, :6], v_cache[:, :, :6], k, k, positions)
    return k_cache[:, :, 1]


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_slice_is_written_in_place(backend):
    k_cache, v_cache, k = random_tensors((2, 2, 8, 4), (2, 2, 8, 4), (2, 2, 2, 4))
    expected = k_cache.clone()
    expected[0, :, 1:3], expected[1, :, 4:6] = k
    function = torch.compile(write, fullgraph=True, backend=backend) if backend else write
    seen = function(k_cache, v_cache, k, torch.tensor([1, 4]))
    assert torch.equal(k_cache, expected)
    assert torch.equal(seen, expected[:, :, 1])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_device_copies_no_cache(device):
    k_cache, v_cache, k = (torch.ones(2, 2, n, 4, device=device) * n for n in (8, 8, 2))
    with nkt.profile() as seen:
        write(k_cache, v_cache, k, torch.tensor([1, 4]).to(device))
    assert seen.count == 1
    assert not [each for each in seen.pytorch if each.kind != "indices"]
    assert device == "meta" or k_cache[1, 0, :, 0].tolist() == [8, 8, 8, 8, 2, 2, 8, 8]


def test_fp8_takes_its_scales():
    k_cache, v_cache = torch.zeros(2, 1, 4, 2, 8, dtype=torch.float8_e5m2)
    k = torch.full((1, 2, 1, 8), 3.0)
    nkt.append_kv(k_cache, v_cache, k, k, [2], k_scale=0.5, v_scale=[1, 2], cache_layout="NHD")
    assert (k_cache[0, 2, :, 0].tolist(), v_cache[0, 2, :, 0].tolist()) == ([6, 6], [3, 1.5])


def serve(q, k_cache, v_cache, k, lengths, table):
    options = {"block_table": table, "cache_layout": "NHD", "k_scale": 0.5, "v_scale": 0.25}
    nkt.append_kv(k_cache, v_cache, k, k, lengths - 1, **options)
    return nkt.decode_attention(q, k_cache, v_cache, lengths, starts=lengths - 1, **options)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_step_sees_what_it_has_appended(backend):
    k_cache, v_cache = (torch.zeros(4, 4, 2, 8, dtype=torch.float8_e5m2) for _ in range(2))
    q, k = torch.ones(2, 2, 1, 8), torch.arange(4.0).reshape(2, 2, 1, 1).repeat(1, 1, 1, 8)
    function = torch.compile(serve, fullgraph=True, backend=backend) if backend else serve
    out = function(q, k_cache, v_cache, k, torch.tensor([6, 2]), torch.tensor([[3, 0], [1, 2]]))
    assert torch.equal(out, k)


def test_slices_on_a_device_share_a_kernel_and_copy_nothing():
    q, whole = torch.empty(2, 4, 1, 8, device="meta"), torch.empty(2, 2, 256, 8, device="meta")
    with nkt.profile() as seen:
        for length in (130, 131, 200):
            nkt.decode_attention(q, whole[:, :, :length], whole[:, :, :length], [length, 5])
    assert (seen.count, seen.distinct) == (3, 1)
    assert not [each for each in seen.pytorch if each.kind != "indices"]


def test_gradients_with_first_keys_a_mask_and_slots_first():
    tensors = random_tensors((2, 2, 1, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    mask, slots = torch.arange(9) != 4, torch.arange(9)
    seen = mask & (slots >= torch.tensor([[2], [0]])) & (slots < torch.tensor([[9], [6]]))

    def ours(q, k, v):
        return nkt.decode_attention(q, k, v, [9, 6], starts=[2, 0], mask=mask, cache_layout="NHD")

    def stock(q, k, v):
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen[:, None, None])

    for pair in zip(*(value_and_gradients(f, tensors) for f in (ours, stock)), strict=True):
        assert_close(*pair)


def test_a_gradient_is_refused():
    k_cache, k = torch.zeros(1, 1, 4, 8), torch.ones(1, 1, 1, 8, requires_grad=True)
    with pytest.raises(ValueError, match="no_grad"):
        nkt.append_kv(k_cache, k_cache.clone(), k, k, [0])
