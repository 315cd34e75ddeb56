"""A matmul on a mesh gives the plain call's answer."""

import ml_dtypes
import numpy as np
import pytest

import nki_kernels as nk
from bench.sharding import peak_bytes
from nki_kernels.runtime.launches import recording
from nki_kernels.sharding.run import call_of, run_on
from nki_kernels_reference.matmul import matmul as reference
from tests.core.helpers import launching
from tests.sharding.helpers import normal

pytestmark = pytest.mark.needs_cores(12)


def sharded_with(plain, a, b, mesh):
    def launch(call, plan):
        return {"out": plain(call.a[0], call.b[0])}

    return run_on(mesh, launching(call_of(nk.matmul, a, b), launch))


@pytest.mark.parametrize("m", [1, 2, 3, 4])
@pytest.mark.parametrize("n", [1, 2])
def test_meshes_up_to_four_by_two(m, n):
    a, b = normal(0, (133, 70), "bfloat16"), normal(1, (70, 201), "bfloat16")
    got = nk.matmul(a, b, mesh=nk.Mesh(m=m, n=n))
    assert got.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(got.astype(np.float64), reference(a, b), rtol=2**-8, atol=1e-4)


def test_the_bias_is_added_once():
    a, b = np.ones((2, 256), np.float32), np.ones((256, 3), np.float32)
    got = nk.matmul(a, b, bias=np.float32([100, 200, 300]), mesh=nk.Mesh(k=2))
    assert got.tolist() == [[356, 456, 556]] * 2


@pytest.mark.parametrize(
    ("dtype", "a_value", "b_values", "activation", "expected"),
    [
        ("bfloat16", 1, [3] + [2] * 127 + [-2] * 128, None, 1),
        ("float16", 32, [32] * 128 + [-32] * 128, None, 0),
        ("float32", 1, [1] * 128 + [-2] * 128, "relu", 0),
    ],
    ids=["not rounded", "not overflowed", "not activated"],
)
def test_partial_sums_travel_as_they_are(dtype, a_value, b_values, activation, expected):
    a, b = np.full((1, 256), a_value, dtype), np.array(b_values, dtype).reshape(256, 1)
    assert nk.matmul(a, b, activation=activation, mesh=nk.Mesh(k=2)).item() == expected


def test_int8_stays_exact_across_devices():
    a, b = np.full((2, 2203), 127, np.int8), np.full((2203, 3), 127, np.int8)
    expected = np.full((2, 3), 127 * 127 * 2203, np.int32)
    np.testing.assert_array_equal(nk.matmul(a, b, mesh=nk.Mesh(k=2)), expected, strict=True)


def test_vectors_and_empty_operands():
    a, b, mesh = normal(0, (9,)), normal(1, (9, 4)), nk.Mesh(m=2, n=2, k=2)
    np.testing.assert_allclose(nk.matmul(a, b, mesh=mesh), a @ b, atol=1e-5)
    assert nk.matmul(b[:0], b.T, mesh=mesh).shape == (0, 9)
    np.testing.assert_array_equal(nk.matmul(b[:, :0], b[:0], mesh=mesh), np.zeros((9, 4)))


@pytest.mark.usefixtures("many_rounds")
def test_rounds_change_no_answer():
    a, b, bias = normal(0, (40, 16)), normal(1, (16, 30)), normal(2, (30,))
    mesh = nk.Mesh(m=2, k=3)
    assert nk.layout(nk.matmul, a, b, mesh=mesh).rounds > 1
    np.testing.assert_allclose(nk.matmul(a, b, bias=bias, mesh=mesh), a @ b + bias, atol=1e-5)


def test_results_repeat_bit_for_bit():
    a, b = normal(0, (20, 500)), normal(1, (500, 20))
    assert len({nk.matmul(a, b, mesh=nk.Mesh(k=5)).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("mesh", [1, nk.Mesh(), nk.Mesh(m=1, k=1)])
def test_a_mesh_of_one_is_the_plain_call(mesh):
    a = normal(0, (130, 130))
    np.testing.assert_array_equal(nk.matmul(a, a, mesh=mesh), nk.matmul(a, a), strict=True)
    assert nk.profile(nk.matmul, a, a, mesh=mesh).to_dict() == nk.profile(nk.matmul, a, a).to_dict()


def test_a_shared_slice_is_cut_once():
    seen = []

    def plain(a, b, **options):
        seen.append((a, b))
        return a @ b

    sharded_with(plain, normal(0, (8, 8)), normal(1, (8, 8)), nk.Mesh(m=4, n=2))
    assert [len({array.ctypes.data for array in arrays}) for arrays in zip(*seen, strict=True)] == [
        4,
        2,
    ]
    assert all(b.flags.c_contiguous for _, b in seen)


def test_equal_shards_are_one_kernel():
    with recording() as record:
        nk.matmul(normal(0, (8, 8)), normal(1, (8, 8)), mesh=nk.Mesh(m=4, n=2))
    assert sorted(call.device for call in record.calls) == list(range(8))
    assert len({call.key for call in record.calls}) == 1


def test_a_failing_shard_gives_no_result():
    def plain(a, b, **options):
        if a[0, 0] == 2:
            raise MemoryError("full")
        return a @ b

    a = np.arange(4, dtype=np.float32).reshape(4, 1)
    with pytest.raises(nk.ShardError, match="device 2 failed: MemoryError: full"):
        sharded_with(plain, a, a.T, nk.Mesh(m=4))


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize(
    ("mesh", "error", "words"),
    [
        (nk.Mesh(heads=2), ValueError, "heads, a dimension that matmul lacks"),
        (nk.Mesh(m=100, n=100), ValueError, "needs 10000 devices"),
        (0, ValueError, "mesh=0"),
        (True, TypeError, "mesh=True"),
        ((4, 2), TypeError, "nk.Mesh or a number"),
    ],
)
def test_a_bad_mesh_is_refused(mesh, error, words, rows):
    with pytest.raises(error, match=words):
        nk.matmul(normal(0, (rows, 4)), normal(1, (4, 4)), mesh=mesh)


def test_profile_covers_the_mesh():
    a = nk.Spec((2048, 2048), "bfloat16")
    whole, shard = nk.profile(nk.matmul, a, a), nk.profile(nk.matmul, a[:1024], a)
    report = nk.profile(nk.matmul, a, a, mesh=nk.Mesh(m=2))
    assert report.devices_us == (shard.latency_us, shard.latency_us)
    assert report.latency_us == shard.latency_us < whole.latency_us
    assert report.flops == whole.flops
    assert report.transfer_bytes == 2 * a.nbytes
    assert report.transfer_us == pytest.approx(20 + 2 * a.nbytes / 320e3)


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    "mesh", [nk.Mesh(m=4, n=2), pytest.param(nk.Mesh(k=8), marks=pytest.mark.slow)], ids=str
)
def test_host_memory_stays_within_twice_the_plain_call(mesh):
    operands = [normal(seed, (1024, 1024), "bfloat16") for seed in (0, 1)]
    nk.matmul(*operands)
    assert peak_bytes(nk.matmul, operands, mesh) <= 2 * peak_bytes(nk.matmul, operands, None)
