"""A quantized weight in `nk.matmul`, and as either operand of the main loop."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.kernels.matmul.schedule import Stream
from nki_kernels.ops.matmul.weights import stored, streamed
from nki_kernels_reference.matmul import matmul, matmul_tolerance
from tests.checks.cases import RandomQuantized
from tests.matmul.helpers import MACHINES, checked_matmul, random

FORMATS = [(codes, block) for codes in ("fp8", "int8") for block in (None, 128)]


def weight(shape, codes="fp8", block=None, start=(0, 0)):
    return RandomQuantized(shape, "bfloat16", codes=codes, block=block, start=start).make(1)


@pytest.mark.parametrize(("codes", "block"), FORMATS)
@pytest.mark.parametrize(
    ("tokens", "machine"), list(zip((1, 5, 130, 260, 70), MACHINES, strict=True))
)
def test_every_way_to_apply_the_scales(codes, block, tokens, machine):
    x, w = random((tokens, 300)), weight((520, 300), codes, block)
    with nk.using(target=machine[0], lnc=machine[1]):
        checked_matmul(x, w, transpose_b=True, out_dtype="float32", plan={"block_k": 256})
        checked_matmul(random((tokens, 520)), w, out_dtype="float32")


@pytest.mark.parametrize(("codes", "block"), FORMATS)
@pytest.mark.parametrize("tokens", [1, 64, 130])
def test_deep_chunks_are_shared_between_engines_and_halves_of_the_array(codes, block, tokens):
    x, w = random((tokens, 1100)), weight((600, 1100), codes, block, start=(30, 0))
    with nk.using(lnc=1):
        plan = {"block_k": 1024, "block_n": 600}
        checked_matmul(x, w, transpose_b=True, out_dtype="float32", plan=plan)


@pytest.mark.parametrize("tokens", [3, 130])
@pytest.mark.parametrize("mesh", [nk.Mesh(n=3), nk.Mesh(k=3)])
def test_a_mesh_may_cut_through_blocks(tokens, mesh):
    w = weight((400, 400), block=128)
    for transpose_b in (True, False):
        checked_matmul(random((tokens, 400)), w, transpose_b=transpose_b, mesh=mesh)


@pytest.mark.parametrize(("codes", "block"), FORMATS)
@pytest.mark.parametrize(("tokens", "start"), [(4, (0, 0)), (4, (50, 100)), (130, (50, 100))])
def test_a_weight_as_the_stationary_operand(codes, block, tokens, start):
    x, w = random((tokens, 300)), weight((260, 300), codes, block, start)
    plain = Stream("transpose", "bfloat16", "bfloat16", 256, 260, 2, 1)
    kernel = nk.load("tests.quantized.kernels:weight_first")[1]
    got = kernel(x.T[None], *stored(w[None]), streamed(plain, w.format, tokens))
    options = {"transpose_b": True, "out_dtype": "float32"}
    error = np.abs(got[0].T - matmul(x, w, **options))
    assert np.all(error <= matmul_tolerance(x, w, **options, chip_errors=False))


@pytest.mark.parametrize("tokens", [2, 130])
def test_small_scales_do_not_underflow_float16(tokens):
    w = nk.quantize(random((128, 256), "float32") * 1e-7, "fp8", block=128)
    x = random((tokens, 256), "float16") / np.float16(100)
    assert checked_matmul(x, w, transpose_b=True, out_dtype="float32").all()


@pytest.mark.parametrize("shape", [(0, 4, 5), (3, 0, 5), (3, 4, 0)])
@pytest.mark.parametrize(("codes", "block"), FORMATS)
def test_empty_products(shape, codes, block):
    m, k, n = shape
    checked_matmul(random((m, k)), weight((n, k), codes, block), transpose_b=True, bias=1.5)


def test_a_weight_is_read_once_and_not_copied():
    w = weight((512, 1024))
    codes, _ = stored(w.reshape(4, 128, 1024).reshape(1, 512, 1024))
    assert codes.flags.c_contiguous
    assert np.shares_memory(codes, w.codes)
    report = nk.profile(nk.matmul, random((1, 1024)), w, transpose_b=True)
    assert report.hbm_bytes < 1.05 * w.nbytes


def test_what_can_not_take_a_quantized_weight_says_so():
    w = weight((16, 16))
    with pytest.raises(TypeError, match="b is quantized, but a has dtype float32"):
        nk.matmul(random((4, 16), "float32"), w)
    with pytest.raises(TypeError, match="only an op's weight may be quantized"):
        nk.matmul(w, random((16, 4)))
    with pytest.raises(ValueError, match="K is 8 in a but 16 in b"):
        nk.matmul(random((4, 8)), w, transpose_b=True)
