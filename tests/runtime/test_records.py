"""Records as arguments: a launch is known by their fields, and arrays within them are arrays."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.runtime.worker import filled
from nki_kernels.sim.records import NKIObject

pytestmark = pytest.mark.simulator_only

KERNELS = """
from dataclasses import dataclass
import nki
import nki.isa as nisa
import nki.language as nl

@dataclass
class Plan(nl.NKIObject):
    count: object

@nki.jit
def unrolled(x, record):
    for _ in range(record.count):
        nl.load(x[0:1])

@nki.jit
def looped(x, record):
    count = nisa.scalar_load(nl.load(record.count[0:1, 1000:1001]))
    nl.fori_loop(0, count, lambda i: nl.load(x[nl.ds(i, 1)]))

@nki.jit
def planned(x, record: Plan):
    looped(x, record)
"""
X = np.zeros((5, 4), np.float32)


@dataclasses.dataclass
class Unprinted:
    count: object = dataclasses.field(repr=False)

    @functools.cached_property
    def twice(self):
        return 2 * self.count


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    count: object


class Named(NamedTuple):
    count: object


class Bare(NKIObject):
    def __init__(self, count):
        self.count = count


RECORDS = [Unprinted, Slotted, Named, Bare]


@pytest.fixture
def load(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    return lambda name: nk.load(f"{tmp_path / 'k.py'}:{name}")[1]


def counts(count):
    """So long that its `repr` leaves out the one element that matters."""
    array = np.zeros((1, 2001), np.int32)
    array[0, 1000] = count
    return array


@pytest.mark.parametrize(
    ("name", "record"), [*(("looped", each) for each in RECORDS), ("planned", Slotted)]
)
def test_arrays_in_a_record_are_followed_but_are_no_part_of_the_key(load, name, record):
    kernel, spec = load(name), record(nk.Spec.of(counts(0)))
    given = [record(counts(1)), record(counts(3)), spec]
    assert [nk.profile(kernel, X, each).iterations for each in given] == [1, 3, 5]
    calls = [launches_of(kernel, X, each).calls[0] for each in given]
    assert len({call.key for call in calls}) == 1
    assert filled(calls[0].shapes()).key == calls[0].key
    with pytest.raises(TypeError, match="record is Spec"):
        kernel(X, spec)


@pytest.mark.parametrize("record", RECORDS)
def test_a_key_follows_a_records_fields_whatever_it_prints(load, record):
    kernel, given = load("unrolled"), [record(2), record(2), record(3)]
    assert getattr(given[0], "twice", 4) == 4
    first, same, other = (launches_of(kernel, X, each).calls[0].key for each in given)
    assert first == same != other


def test_each_launch_has_the_fields_that_its_record_held_then(load):
    kernel, record = load("unrolled"), Bare(1)

    def twice():
        kernel(X, record)
        record.count = 3
        kernel(X, record)

    assert nk.profile(twice).total_instructions == 4
