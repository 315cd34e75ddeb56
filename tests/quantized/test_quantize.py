"""Making a `Quantized`, from floats or from a checkpoint, and cutting it."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels_reference.quantized import values
from tests.checks.cases import Random
from tests.matmul.helpers import checked_matmul, random

E4M3FN = ml_dtypes.float8_e4m3fn
ERRORS = {"int8": (0, 1 / 254), "fp8": (2**-4, 2**-10 / 240), "float8_e5m2": (2**-3, 2**-32)}
"""Half a step between codes: of the value itself, or of the largest that shares its scale."""

shapes = st.tuples(st.integers(1, 2), st.integers(1, 300), st.integers(1, 300))
blocks = st.sampled_from([None, 128])


def largest_beside(weight, block):
    largest = np.abs(weight)
    height, width = (block, block) if block else (1, weight.shape[-1])
    for top in range(0, weight.shape[-2], height):
        for left in range(0, weight.shape[-1], width):
            part = largest[..., top : top + height, left : left + width]
            part[...] = part.max(axis=(-2, -1), keepdims=True)
    return largest


@given(shapes, st.sampled_from(list(ERRORS)), blocks, st.sampled_from([1e-20, 1, 1e30]))
def test_each_value_goes_to_the_nearest_code(shape, dtype, block, size):
    weight = Random(shape, "float32", "uneven", size).make(0).astype(np.float64)
    quantized = nk.quantize(weight, dtype, block=block)
    own, shared = ERRORS[dtype]
    allowed = np.maximum(own * np.abs(weight), shared * largest_beside(weight, block))
    assert np.all(np.abs(values(quantized) - weight) <= 1.001 * allowed)
    assert np.array_equal(quantized.dequantize("float64"), values(quantized))


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("size", [0, 1e-44, np.finfo(np.float32).max])
def test_extreme_rows_stay_finite(dtype, size):
    found = nk.quantize(np.full((2, 3), size, np.float32), dtype).dequantize("float64")
    assert np.allclose(found, size, rtol=1e-6, atol=1e-38)


@given(shapes, blocks, st.data())
def test_slices_and_reshapes_keep_their_values(shape, block, data):
    weight = nk.quantize(Random(shape, "float32", "uneven").make(0), "int8", block=block)
    whole = values(weight)
    for _ in range(2):
        index = tuple(
            slice(*sorted(data.draw(st.integers(0, n)) for _ in "ab")) for n in whole.shape
        )
        index = (slice(None), *index[1:])
        weight, whole = weight[index], whole[index]
        assert np.array_equal(values(weight), whole)
        rows = whole.shape[0] * whole.shape[1]
        count = data.draw(st.sampled_from([n for n in (1, 2, 3, 4) if rows % n == 0]))
        shape = (count, rows // count, whole.shape[2])
        weight, whole = weight.reshape(shape), whole.reshape(shape)
        assert np.array_equal(values(weight), whole)


def test_a_slice_of_no_rows_within_a_block_can_be_reshaped():
    weight = nk.quantize(random((5, 7)), "int8", block=128)[3:3].reshape(2, 0, 7)
    assert weight.dequantize().shape == (2, 0, 7)


@pytest.mark.parametrize("tokens", [2, 130])
def test_blocks_that_a_reshape_has_cut_still_multiply(tokens):
    heads = nk.quantize(random((384, 200)), "fp8", block=128).reshape(4, 96, 200)
    weight = heads[1:].reshape(288, 200)
    checked_matmul(random((tokens, 200)), weight, transpose_b=True)
    checked_matmul(random((tokens, 288)), weight)


@pytest.mark.parametrize(("block", "shape"), [(None, (256, 1)), (None, (256,)), (128, (2, 2))])
def test_published_codes_are_converted_only_where_the_chip_lacks_them(block, shape):
    codes = np.resize(np.delete(np.arange(256, dtype=np.uint8), [127, 255]), (256, 200))
    codes[128:] &= 0b10111111  # These stay below 2.
    codes, scales = codes.view(E4M3FN), np.full(shape, 0.25, ml_dtypes.bfloat16)
    exact = codes.astype(np.float64) / 4
    with nk.using(target="trn3"):
        kept = nk.quantize(codes, block=block, scales=scales)
        assert nk.quantize(codes, "fp8", block=block, scales=scales).dtype.name == "float8_e4m3"
        checked_matmul(random((3, 200)), kept, transpose_b=True)
    assert kept.dtype == E4M3FN
    assert np.array_equal(values(kept), exact)
    with nk.using(target="trn2"):
        converted = nk.Quantized(codes, scales, block)
        with pytest.raises(TypeError, match="float8_e4m3fn, which trn2 lacks"):
            nk.matmul(random((3, 200)), kept, transpose_b=True)
    error = np.abs(values(converted) - exact)
    assert not error[128:].any()
    assert np.all(error <= np.where(np.abs(exact) < 2**-7, 2**-11, 0))


@pytest.mark.parametrize("scales", [0.5, [0.5, 0.5], np.full((2, 1, 1), 0.5)])
def test_a_matrix_may_have_one_scale(scales):
    assert np.all(nk.Quantized(np.full((2, 3, 4), 6, np.int8), scales).dequantize() == 3)


def test_specs_give_what_values_would():
    for block in (None, 128):
        real = nk.quantize(random((3, 130, 260)), "fp8", block=block)
        spec = nk.quantize(nk.Spec((3, 130, 260), "bfloat16"), "fp8", block=block)
        assert (spec.shape, spec.format, spec.nbytes) == (real.shape, real.format, real.nbytes)


ONES, CODES = np.ones((4, 4), np.float32), np.ones((4, 4), np.int8)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (ONES, {}, "dtype is missing"),
        (ONES, {"dtype": "int4"}, "dtype='int4' is not supported"),
        (ONES, {"dtype": "fp8", "block": 64}, "block=64 is not supported"),
        (ONES, {"dtype": "fp8", "block": (1, 128)}, "is not supported: pass 128"),
        (ONES[0], {"dtype": "fp8"}, r"reshape it to \(..., out, in\)"),
        (ONES * np.inf, {"dtype": "int8"}, "not finite"),
        (ONES, {"scales": 1.0}, "weight has dtype float32"),
        (CODES, {"dtype": "int8"}, "pass its scales="),
        (CODES, {"dtype": "fp8", "scales": 1.0}, "the codes are int8"),
        (CODES, {"scales": np.ones((1, 4))}, r"pass shape \(4, 1\)"),
        (CODES, {"scales": np.nan}, "pass finite scales"),
        (nk.quantize(ONES, "int8"), {"dtype": "fp8"}, "quantized already"),
    ],
)
def test_bad_arguments_are_named(weight, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nk.quantize(weight, **options)
