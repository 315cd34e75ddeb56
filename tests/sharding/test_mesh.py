"""The mesh value, and the arithmetic of cutting."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.core.partition import boxes_of, cells, index_of, split, split_by_work
from nki_kernels.ops.matmul.product import MATMUL
from nki_kernels.sharding.mesh import check_mesh, meshes_within


def test_a_mesh_is_a_value():
    mesh = nk.Mesh(n=2, m=4, k=1)
    assert mesh == nk.Mesh(m=4, n=np.int64(2)) == pickle.loads(pickle.dumps(mesh))
    assert len({mesh, nk.Mesh(m=4, n=2), nk.Mesh(m=2, n=4)}) == 2
    assert (repr(mesh), mesh.size, nk.Mesh().size) == ("Mesh(m=4, n=2)", 8, 1)
    assert [(place["m"], place["n"]) for place in mesh.coordinates()[:3]] == [
        (0, 0),
        (0, 1),
        (1, 0),
    ]


@pytest.mark.parametrize(
    ("factors", "error", "words"),
    [
        ({"rows": 2}, ValueError, "no dimension 'rows'"),
        ({"m": 0}, ValueError, "m=0 must be at least 1"),
        ({"k": -2}, ValueError, "k=-2"),
        ({"m": 2.0}, TypeError, "whole number"),
        ({"m": True}, TypeError, "whole number"),
    ],
)
def test_bad_factors_are_refused(factors, error, words):
    with pytest.raises(error, match=words):
        nk.Mesh(**factors)


def test_unnamed_factors_are_refused():
    with pytest.raises(TypeError, match="mesh=8"):
        nk.Mesh(4, 2)


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    ("target", "lnc", "cores"), [("trn2", 2, 64), ("trn2", 1, 128), ("trn1", 1, 32)]
)
def test_a_mesh_may_fill_the_machine_and_no_more(target, lnc, cores):
    with nk.using(target=target, lnc=lnc):
        check_mesh(cores, MATMUL)
        for mesh in (cores + 1, nk.Mesh(m=cores, n=2), nk.Mesh(k=10**30)):
            with pytest.raises(ValueError, match=f"has {cores} logical cores"):
                check_mesh(mesh, MATMUL)


def test_every_factoring_is_listed_once():
    meshes = list(meshes_within(12, dict.fromkeys("mnk", range(1, 13))))
    assert len(meshes) == len(set(meshes))
    assert {mesh.size for mesh in meshes} == set(range(1, 13))
    assert sum(mesh.size == 12 for mesh in meshes) == 18


@given(st.integers(0, 50), st.integers(0, 300), st.integers(1, 70))
def test_split_is_even_and_complete(start, length, parts):
    cuts = split(range(start, start + length), parts)
    assert list(itertools.chain(*cuts)) == list(range(start, start + length))
    assert len(cuts) == parts
    assert max(map(len, cuts)) - min(map(len, cuts)) <= 1


@given(st.lists(st.integers(0, 30), min_size=1, max_size=9), st.integers(1, 4))
def test_split_by_work_is_the_best_there_is(weights, parts):
    def work(span):
        return sum(weights[index] for index in span)

    size = len(weights)
    cuts = split_by_work(range(size), parts, work, step=1)
    best = min(
        max(work(range(*ends)) for ends in itertools.pairwise((0, *inner, size)))
        for inner in itertools.combinations_with_replacement(range(size + 1), parts - 1)
    )
    assert list(itertools.chain(*cuts)) == list(range(size))
    assert max(map(work, cuts)) == best


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_hold_a_flat_range(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    numbers = np.arange(math.prod(shape)).reshape(shape)
    boxes = boxes_of(range(start, stop), shape)
    assert [n for box in boxes for n in numbers[index_of(box)].flat] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_cells_name_the_boxes_that_overlap():
    boxes = {"a": (range(4), range(2)), "b": (range(2, 6), range(2))}
    assert list(cells(boxes)) == [
        ((range(2), range(2)), ("a",)),
        ((range(2, 4), range(2)), ("a", "b")),
        ((range(4, 6), range(2)), ("b",)),
    ]


def test_a_description_may_share_only_a_meshs_dimensions():
    with pytest.raises(ValueError, match=r"'columns', a dimension that Mesh lacks.*fields"):
        check_mesh(2, dataclasses.replace(MATMUL, mesh=("m", "columns")))
