"""Kernels are ordinary Python, and take records as arguments."""

import importlib

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

RECORDS = """
from dataclasses import dataclass
from typing import NamedTuple

class Span(NamedTuple):
    start: int
    stop: int

@dataclass(frozen=True, slots=True)
class Scale:
    factor: float
    bias: object = None

@dataclass(frozen=True)
class Launch:
    scale: Scale
    spans: tuple

    def columns(self):
        yield from (slice(*span) for span in self.spans)
"""
KERNEL = """
import nki.language as nl
from case_records import Launch, Span

def kernel(x, *, launch):
    assert type(launch) is Launch and type(launch.spans[0]) is Span
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    scaled = lambda tile: nl.multiply(tile, launch.scale.factor)
    for columns, tile in [(c, nl.load(x[:, c])) for c in launch.columns()]:
        out[:, columns] = nl.add(scaled(tile), nl.load(launch.scale.bias[:, columns]))
    return out
"""


def test_plain_records_arrive_as_the_kernels_own_classes(tmp_path, monkeypatch):
    (tmp_path / "case_records.py").write_text(RECORDS)
    (tmp_path / "case.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    host, x = importlib.import_module("case_records"), np.arange(8, dtype="f").reshape(2, 4)
    launch = host.Launch(host.Scale(2.0, x), (host.Span(0, 1), host.Span(1, 4)))
    with nk.using(mode="simulator", lnc=1):
        np.testing.assert_array_equal(
            nk.load(f"{tmp_path}/case.py:kernel")(x, launch=launch), 3 * x
        )


def test_a_record_built_without_a_field_warns_and_has_none(run):
    body = """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Plan(nl.NKIObject):
            rows: int
            columns: int
            depth: int = 3
        return dataclasses.astuple(Plan(1))
    """
    with pytest.warns(nk.KernelWarning, match=r"case\.py:\d+: record: Plan is built without col"):
        assert run(body) == (1, None, 3)
