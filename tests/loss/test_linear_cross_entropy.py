"""The loss and its gradients. tests/checks draws their arguments at random."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.loss import plan
from nki_kernels.runtime.launches import recording
from nki_kernels.sharding.run import call_of, run_on
from tests.checks.cases import Random, RandomQuantized
from tests.checks.helpers import checked

LABELS = np.array([3, -100, 0, 599, -100, 512])


def normal(*shape, dtype="bfloat16"):
    return Random(shape, dtype).make(shape).copy()


X, WEIGHT, D_OUT = normal(6, 20), normal(600, 20), normal(6, dtype="float32")


def both_passes(x, weight, labels, d_out, **options):
    out, lse = checked(nk.linear_cross_entropy, x, weight, labels, return_lse=True, **options)
    return out, checked(nk.linear_cross_entropy_backward, x, weight, labels, lse, d_out, **options)


def test_each_row_takes_its_own_gradient_and_only_ignored_rows_are_zero():
    out, (dx, _, _) = both_passes(X, WEIGHT, LABELS, D_OUT)
    assert ((out == 0) == (LABELS == -100)).all()
    assert (dx.any(axis=1) == (LABELS != -100)).all()


def test_an_ignored_token_may_hold_anything():
    x = np.where((LABELS == -100)[:, None], np.nan, X).astype(X.dtype)
    assert np.isfinite(checked(nk.linear_cross_entropy, x, WEIGHT, LABELS)).all()


@pytest.mark.parametrize("mesh", [None, nk.Mesh(n=2)], ids=str)
def test_rows_of_huge_logits_of_either_sign(mesh):
    x, weight = np.array([[1], [-1]], "f4"), np.array([[300], [301]], "f4")
    out, _ = both_passes(x, weight, [0, 0], 1.0, mesh=mesh)
    assert out == pytest.approx([1.313262, 0.313262], abs=1e-4)


@pytest.mark.parametrize("mesh", [None, nk.Mesh(n=2)], ids=str)
@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_a_common_offset_does_not_lose_the_count_of_classes(mesh, smoothing):
    options = {"bias": np.full(8, -1e9, "f4"), "label_smoothing": smoothing, "mesh": mesh}
    out = checked(nk.linear_cross_entropy, np.zeros_like(X), WEIGHT[:8], [7] * 6, **options)
    assert out == pytest.approx(np.log(8), rel=1e-4)


@pytest.mark.parametrize("mesh", [None, nk.Mesh(n=3)], ids=str)
def test_a_bias_of_minus_infinity_hides_a_class(mesh):
    bias = np.where(np.arange(600) < 513, -np.inf, 0).astype("f4")
    out, (_, dweight, _) = both_passes(X, WEIGHT, LABELS, D_OUT, bias=bias, mesh=mesh)
    assert np.isinf(out).tolist() == [True, False, True, False, False, True]
    assert not dweight[4:512].any()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(plan, "_chunk_classes", lambda problem, lnc: 256)
    plan._plan.cache_clear()
    yield
    plan._plan.cache_clear()


@pytest.mark.parametrize(
    ("target", "weight"),
    [
        ("trn2", Random((513, 140), "bfloat16", size=0.2)),
        ("trn1", RandomQuantized((700, 140), "bfloat16", codes="int8")),
        ("trn3", RandomQuantized((768, 140), "bfloat16", block=128, start=(101, 64))),
    ],
)
@pytest.mark.usefixtures("small_chunks")
def test_a_vocabulary_in_chunks(target, weight):
    classes = weight.shape[0]
    labels = np.arange(130) * 4 + classes - 517
    options = {"bias": normal(classes), "softcap": 8.0, "label_smoothing": 0.1, "divisor": 7}
    with nk.using(target=target), recording() as record:
        both_passes(normal(130, 140), weight.make(0), labels % classes, normal(130), **options)
    assert [call.arguments["schedule"].count for call in record.calls] == [2, 2]


def test_other_divisors_and_shards_compile_nothing_more():
    with recording() as record:
        for divisor in (3, 4.5):
            nk.linear_cross_entropy(X, WEIGHT, LABELS, divisor=divisor, mesh=nk.Mesh(n=3))
    assert (len(record.calls), len({call.key for call in record.calls})) == (8, 2)


def test_a_wrong_label_that_the_host_never_saw_gives_an_infinite_loss():
    call = call_of(nk.linear_cross_entropy, X, WEIGHT, LABELS)
    labels = np.array([600, -1, 2**31 - 1, -100, 0, 599], np.int32)
    out = run_on(None, call.given(labels=labels))["out"]
    assert np.isposinf(out).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 0, 5), (5,)])
def test_empty_shapes_and_a_lone_token(shape):
    labels, weight = np.ones(shape[:-1], int), normal(4, shape[-1])
    both_passes(normal(*shape), weight, labels, 0.5, bias=normal(4))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": [0, 0, 600, 0, 0, 0]}, ValueError, r"labels\[2\] is 600, outside.* 0 to 599"),
        ({"labels": [2**32] * 6}, ValueError, "outside the vocabulary"),
        ({"ignore_index": -1}, ValueError, r"labels\[1\] is -100.*which is -1"),
        ({"ignore_index": 2**31}, ValueError, "fits int32"),
        ({"labels": LABELS[:5]}, ValueError, r"a class for each token, \(6,\)"),
        ({"labels": LABELS / 2}, TypeError, "labels has dtype float64"),
        ({"weight": WEIGHT.T}, ValueError, r"pass \(\.\.\., hidden\) and \(classes, hidden\)"),
        ({"weight": WEIGHT[:0]}, ValueError, "weight has 0 classes"),
        ({"weight": WEIGHT.astype("f4")}, TypeError, "one dtype"),
        ({"bias": normal(1, 600)}, ValueError, r"one for each class, \(600,\)"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softcap": 1e37}, ValueError, "softcap is 1e"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"divisor": D_OUT}, ValueError, "a single number"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        nk.linear_cross_entropy(**{"x": X, "weight": WEIGHT, "labels": LABELS} | changes)


def test_an_upstream_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"d_out has shape \(5,\)"):
        nk.linear_cross_entropy_backward(X, WEIGHT, LABELS, D_OUT, D_OUT[:5])
