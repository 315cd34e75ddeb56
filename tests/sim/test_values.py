"""What instructions, views and the functions of `nki.language` compute."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3
from scipy import special

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

X, Y = np.random.default_rng(0).standard_normal((2, 16, 24), np.float32)
C = Y[:, :1]
ROW, COLUMN = np.ogrid[:16, :24]
PICKS = np.arange(16) * 5 % 16
SETUP = """
x, y = nl.load(a), nl.load(b)
c, d, r, picks = y[:, :1], sb(16, 24), sb(16, 1), sb(16, 1, dtype=int32)
nisa.iota(picks, [[0, 1]], 0, 5)
nisa.tensor_scalar(picks, picks, nl.bitwise_and, 15)
positive = nl.greater(y, 0.0, uint8)
"""
FLOAT32_MIN = np.finfo(np.float32).min
TOP = -np.sort(-X)[:, :8]


def recurrence():
    columns = [C[:, 0]]
    for x, y in zip(X.T, Y.T, strict=True):
        columns.append(y - x * columns[-1])
    return np.stack(columns[1:], axis=1)


def slope(function):
    return lambda x: (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


# Each body leaves its result in `d`, or in `r` for one value a row.
# fmt: off
INSTRUCTIONS = {
    "nisa.tensor_tensor(d, x, y, nl.subtract)": X - Y,
    "nisa.tensor_scalar(d, x, nl.subtract, c, True, nl.maximum, 0.5)": np.maximum(C - X, 0.5),
    "nisa.tensor_scalar(d, x, nl.abs_max, 1.0)": np.where(abs(X) > 1, X, 1),
    "nisa.scalar_tensor_tensor(d, x, nl.multiply, c, nl.subtract, y, reverse1=True)": Y - X * C,
    "nisa.tensor_scalar_reduce(d, x, nl.add, c, nl.min, r, reduce_res_negate=True); d = r":
        -(X + C).min(1, keepdims=True),
    "nisa.tensor_scalar_reduce(d, x, nl.add, 0.0, nl.add, None, False, reduce_cmd.load_reduce, c);"
    "nisa.tensor_scalar_reduce(d, y, nl.add, 0.0, nl.add, r, False, reduce_cmd.reduce); d = r":
        C + (X + Y).sum(1, keepdims=True),
    "d = sb(16, 4); nisa.tensor_reduce(d, nl.maximum, x.reshape((16, 4, 6)), 2, True)":
        -X.reshape(16, 4, 6).max(2),
    "nisa.activation(d, nl.tanh, x, c, 0.5)": np.tanh(0.5 * X + C),
    "nisa.activation_reduce(d, nl.exp, x, nl.add, None);"
    "nisa.activation(d, nl.exp, y, None, 1.0, nl.add, r, reduce_cmd.reduce); d = r":
        (np.exp(X) + np.exp(Y)).sum(1, keepdims=True),
    "nisa.activate2(d, nl.prelu, x, 2.0, c, nl.multiply, nl.subtract, 0.1, reverse1=True)":
        np.maximum(C - 2 * X, 0.1 * (C - 2 * X)),
    "nisa.exponential(d, x, c, r, reduce_cmd.reset_reduce); d = r":
        np.exp(X - C).sum(1, keepdims=True),
    "nisa.iota(d, [[100, 4], [1, 6]], 7, -2)": 7 - 2 * ROW + COLUMN // 6 * 100 + COLUMN % 6,
    "nisa.affine_select(d, [[-1, 24]], 1, x, 9.0, nl.greater_equal, 2)":
        np.where(ROW + 2 >= COLUMN, X, 9),
    "nisa.range_select(d, x, nl.greater, nl.less, c, nl.full((16, 1), 9, float32), range_start=-3)":
        np.where((COLUMN - 3 > C) & (COLUMN - 3 < 9), X, FLOAT32_MIN),
    "nisa.select_reduce(d, positive, x, c, reverse_pred=True)": np.where(Y > 0, C, X),
    "nisa.select_reduce(d, positive, x, -9.0, r, reduce_cmd.reset_reduce); d = r":
        np.where(Y > 0, X, -9).max(1, keepdims=True),
    "nisa.tensor_copy_predicated(d, x, positive)": np.where(Y > 0, X, 1),
    "nisa.tensor_tensor_scan(d, x, y, c, nl.multiply, nl.subtract, reverse1=True)": recurrence(),
    "nisa.tensor_scalar_cumulative(d, x, nl.multiply, nl.add, 2.0)": np.cumsum(2 * X, axis=1),
    "s, d = sb(16, 12), sb(16, 2); nisa.bn_stats(s[:, :6], x[:, :9]);"
    "nisa.bn_stats(s[:, 6:], x[:, 9:]); nisa.bn_aggr(d, s)": np.stack([X.mean(1), X.var(1)], 1),
    "d = sb(16, 8); nisa.max8(d, x)": TOP,
    "t, d = sb(16, 8), sb(16, 8, dtype=uint32); nisa.max8(t, x); nisa.nc_find_index8(d, x, t)":
        np.argsort(-X)[:, :8],
    "t = sb(16, 8); nisa.max8(t, x); nisa.nc_match_replace8(d, x, t, -9.0)":
        np.where(TOP[:, -1:] <= X, -9, X),
    "nisa.nc_n_gather(r, x, picks.view(uint32)); d = r": X[np.arange(16), PICKS][:, None],
    "nisa.nc_stream_shuffle(d, x, [3, 255] * 16)": np.where(ROW % 2, 1, X[3]),
    "d = sb(1, 24); nisa.tensor_partition_reduce(d, nl.average, x)": X.mean(0, keepdims=True),
    "d = ps(24, 24); nisa.nc_matmul(d, x, y); nisa.nc_matmul(d, y, x)": X.T @ Y + Y.T @ X,
    "d = sb(24, 16); nisa.nc_transpose(d, x)": X.T,
    "d = sb(6, 4, 16); nisa.dma_transpose(d, a.reshape((16, 4, 6)))": X.reshape(16, 4, 6).T,
    "nisa.dma_compute(d, [a, y, d], nl.add)": X + Y + 1,
    "nisa.dma_copy(d, a.vector_select(0, picks))": X[PICKS],
    "nisa.dma_copy(d, a[:8].vector_select(0, picks), oob_mode=oob_mode.skip)":
        np.where(PICKS[:, None] < 8, X[PICKS], 1),
    "t = hbm(16, 24); nisa.dma_copy(t.vector_select(0, picks), x); d = nl.load(t)":
        X[np.argsort(PICKS)],
    "d = nl.load(a.ap([[24, 4], [2, 3]], 1, scalar_offset=picks[1]))": X[5:9, 1:7:2],
    "d = nl.load(a.ap([[48, 1], [1, 48]], scalar_offset=picks[1], dtype=bfloat16)).view(float32)":
        X[5:6],
    "nl.fori_loop(1, 6, lambda i: nisa.tensor_tensor(d, d, nl.load(a.select(0, i).expand_dim(0)"
    ".broadcast(0, 16)), nl.add), 2)": np.broadcast_to(1 + X[1:6:2].sum(0), X.shape),
    "for cmd in (reduce_cmd.reset_reduce, reduce_cmd.reduce): nisa.scalar_tensor_tensor("
    "d, x, nl.add, c, nl.multiply, y, reduce_cmd=cmd, reduce_op=nl.add, reduce_res=r)\nd = r":
        2 * ((X + C) * Y).sum(1, keepdims=True),
    "nisa.activation(d, nl.log, nl.abs(x), scale=2.0**80, engine=engine.gpsimd)":
        np.log(abs(X) * 2.0**80),
    "d = nl.log1p(nl.abs(x))": np.log1p(abs(X)),
    "n = nisa.register_alloc(); nisa.register_load(n, nl.load(out(picks)[1:2]));"
    "nl.fori_loop(2, n, lambda i: nisa.tensor_tensor(d, d, x, nl.add))": 1 + 3 * X,
}
FUNCTIONS = {
    "x[2:, -3::2]": X[2:, -3::2],
    "x.reshape((16, 4, 6))[..., 1]": X[:, 1::6],
    "x.reshape_dim(1, (4, -1)).permute((0, 2, 1))": X.reshape(16, 4, 6).transpose(0, 2, 1),
    "x.rearrange(('p', ('h', 'w')), ('p', 'w', 'h'), {'h': 4})":
        X.reshape(16, 4, 6).transpose(0, 2, 1),
    "x.reshape((16, 2, 3, 4)).flatten_dims(1, 2).select(2, 3)": X[:, 3::4],
    "x.expand_dim(1).squeeze_dim(1).slice(1, 1, 9, 3)": X[:, 1:9:3],
    "x[:, nl.ds(3, 1)].broadcast(1, 5)": X[:, [3] * 5],
    "x.ap([[24, 8], [-1, 4]], 5)": X[:8, 5:1:-1],
    "x.view(uint8)": X.view(np.uint8),
    "nl.subtract(1.0, x)": 1 - X,
    "nl.negative(x)": -X,
    "nl.reciprocal(x)": 1 / X,
    "nl.rsqrt(nl.abs(x))": abs(X) ** -0.5,
    "nl.sin(nl.multiply(x, 5.0))": np.sin(5 * X),
    "nl.logical_not(positive)": Y <= 0,
    "nl.where(positive, x, y)": np.where(Y > 0, X, Y),
    "nl.mean(x, 1)": X.mean(1, keepdims=True),
    "nl.softmax(x)": special.softmax(X, axis=1),
    "nl.transpose(x)": X.T,
    "nl.load_transpose2d(a)": X.T,
    "nl.matmul(x, y, transpose_x=True)": X.T @ Y,
    "nl.broadcast_to(x[:1, :1], (70, 3))": np.full((70, 3), X[0, 0]),
    "nl.expand_dims(nl.zeros_like(x), -1)": np.zeros((16, 24, 1)),
    "nl.shared_identity_matrix(5)": np.eye(5),
    "nl.load(nl.shared_constant(__import__('numpy').eye(3, dtype='float32')))": np.eye(3),
}
# fmt: on
ACTIVATIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_apprx_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_apprx_sigmoid": lambda x: x * special.expit(1.702 * x),
    "silu": lambda x: x * special.expit(x),
    "erf": special.erf,
    "sigmoid": special.expit,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
}
ACTIVATIONS |= {
    f"{name}_dx": slope(ACTIVATIONS[name]) for name in ("gelu", "gelu_apprx_sigmoid", "silu", "erf")
}
CASES = (
    INSTRUCTIONS
    | {f"d = {expression}": value for expression, value in FUNCTIONS.items()}
    | {f"d = nl.{name}(x)": function(X.astype(float)) for name, function in ACTIVATIONS.items()}
)


@pytest.mark.parametrize("body", CASES)
def test_values(run, body):
    actual = run(f"{SETUP}{body}\nreturn out(d)", X, Y, target="trn3")
    assert actual.shape == CASES[body].shape
    np.testing.assert_allclose(actual, CASES[body], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("int8", [0.5, 1.5, -2.5, 300, -300], [0, 2, -2, 127, -128]),
        ("bfloat16", [1 + 2**-8, 1 + 3 * 2**-8], [1, 1 + 2**-6]),
        ("tfloat32", [1 + 2**-11, 1 + 3 * 2**-11], [1, 1 + 2**-9]),
        ("float8_e4m3", [240, 256], [240, np.inf]),
    ],
)
def test_rounding(run, dtype, given, expected):
    actual = run(f"return out(nl.copy(nl.load(a), nl.{dtype}))", np.array([given], np.float32))
    np.testing.assert_array_equal(actual[0].astype(float), expected)


def test_int32_is_exact_only_on_gpsimd(run):
    body = "x = nl.load(a); nisa.tensor_tensor(x, x, x, nl.add, engine.{}); return out(x)"
    x = np.array([[2**24 + 1]], np.int32)
    assert run(body.format("unknown"), x) == 2**25 + 2
    with pytest.warns(nk.KernelWarning, match="inexact"):
        assert run(body.format("vector"), x) == 2**25


def test_shifts_are_logical(run):
    assert run("return out(nl.right_shift(nl.load(a), 28))", np.array([[-1]], np.int32)) == 15


def test_a_transpose_spreads_nan_on_trn1_only(run):
    x = np.eye(4, dtype=bfloat16)
    x[0, 1] = np.nan
    body = "return out(nl.transpose(nl.load(a), float32))"
    assert [np.isnan(run(body, x, target=target)).sum() for target in ("trn1", "trn2")] == [4, 1]


def test_double_row_contracts_pairs(run):
    a, b = (v.reshape(16, 2, 12).astype(float8_e4m3) for v in (X, Y))
    body = "d = ps(12, 12); nisa.nc_matmul(d, nl.load(a), nl.load(b), perf_mode=DOUBLE_ROW)"
    expected = np.einsum("pki,pkj->ij", a.astype(float), b.astype(float))
    np.testing.assert_allclose(run(f"{body}; return out(d)", a, b), expected, atol=1e-5)


def test_duplicates_are_matched_from_either_end(run):
    data = np.array([[1, 2, 3, 4, 8, 8, 8, 8, 8, 8, 8]], np.float32)
    body = """
        x, vals, i, j = nl.load(a), nl.load(b), sb(1, 8, dtype=uint32), sb(1, 8, dtype=uint32)
        nisa.nc_find_index8(i, x, vals)
        nisa.nc_match_replace8(x, x, vals, 0.0, j)
        return out(i), out(j)
    """
    first, last = run(body, data, np.array([[5, 8, 8, 8, 8, 8, 8, 8]], np.float32))
    assert first[0].tolist() == [2**32 - 1, 4, 5, 6, 7, 8, 9, 10]
    assert last[0, 1:].tolist() == [10, 9, 8, 7, 6, 5, 4]


def test_unwritten_memory_is_nan_even_times_zero(run):
    with pytest.warns(nk.KernelWarning, match="unwritten"):
        assert np.isnan(run("return out(nl.multiply(nl.ndarray((2, 2), bfloat16), 0.0))")).all()


@pytest.mark.parametrize(("fold", "expected"), [("abs_max", -5), ("abs_min", -1)])
def test_a_reduction_by_magnitude_keeps_the_sign(run, fold, expected):
    body = f"""
        x, r = nl.load(a), sb(1, 1)
        nisa.activate2(x, nl.copy, x, 0.0, 0.0, nl.bypass, nl.bypass, reduce_op=nl.{fold},
                       reduce_res=r, reduce_cmd=reduce_cmd.reset_reduce)
        return out(r)
    """
    assert run(body, np.float32([[3, -5, -1, 2]]), target="trn3") == expected


def test_an_idle_vector_instruction_spoils_the_accumulator(run):
    with pytest.warns(nk.KernelWarning, match="leftovers"):
        run("""
            x = sb(8, 8)
            nisa.tensor_scalar_reduce(x, x, nl.add, 0.0, nl.add)
            nisa.select_reduce(x, sb(8, 8, dtype=uint8), x, 0.0)
            nisa.tensor_scalar_reduce(x, x, nl.add, 0.0, nl.add, sb(8, 1), False, reduce_cmd.reduce)
        """)


def test_a_kernel_that_writes_its_argument_leaves_the_callers_array(run):
    x = np.zeros((4, 4), np.float32)
    assert run("a[:1] = sb(1, 4); return a", x).sum() == 4
    assert not x.any()


@pytest.mark.parametrize("body", [body for body in INSTRUCTIONS if "register_load" not in body])
def test_every_instruction_can_be_profiled(load, body):
    with nk.using(target="trn3", lnc=1):
        report = nk.profile(load(f"{SETUP}{body}\nreturn out(d)"), nk.Spec.of(X), nk.Spec.of(Y))
    assert 0 < report.latency_us < 1000
