"""The probes of `verify`, and the comparison of instructions that calls for them."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nki_kernels as nk
from bench.precedents import probed_traits, traits, uses_of
from bench.traces import listing
from nki_kernels.cli.probes import PROBES
from nki_kernels.sim.uses import recorded_uses
from tests.matmul.helpers import MACHINES


@pytest.mark.parametrize(("target", "lnc"), MACHINES)
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.title)
def test_a_probe_passes_and_notices_one_wrong_element(probe, target, lnc):
    values = probe.values()
    with nk.using(target=target, lnc=lnc):
        result = probe.function(**values)
    assert probe.check(values, result).wrong == 0
    result.flat[np.argmin(np.abs(result))] += 0.01
    assert probe.check(values, result).wrong == 1


def test_the_manual_gives_the_reason_for_every_probe():
    page = (Path(__file__).parents[2] / "docs" / "trainium.md").read_text(encoding="utf-8")
    table = page.partition("| Probe |")[2].partition("\n\n")[0]
    named = {
        name for row in table.splitlines()[2:] for name in re.findall("`(.*?)`", row.split("|")[1])
    }
    assert named == {probe.title for probe in PROBES}


@pytest.mark.simulator_only
def test_a_probe_has_the_traits_of_the_use_that_it_stands_for():
    x = np.ones((2, 2), np.int8)
    with recorded_uses() as uses:
        nk.matmul(x, x, transpose_a=True)
    converting = "dma_copy on dma, dst 16-bit float, src int8"
    assert converting in {trait for use in uses for trait in traits(use)}
    assert probed_traits()[converting] == ["int8-load"]


@pytest.mark.simulator_only
def test_the_comparison_sees_a_barrier_in_branches_that_rarely_run():
    x, bounds = nk.Spec((620, 1, 4), "bfloat16"), (0, 600, 620)
    call = partial(nk.varlen_attention, x, x, x, bounds, bounds, plan={"exact": False})
    uses = uses_of([call], "trn2/2")
    nested = "core_barrier on gpsimd, loops=2"
    assert nested in {trait for use in uses for trait in traits(use)}
    assert probed_traits()[nested] == ["nested-barrier"]


@pytest.mark.simulator_only
def test_a_listing_repeats_and_shows_a_changed_immediate():
    x = nk.Spec((8, 8), "bfloat16")
    first, again, other = (listing(nk.matmul, {"a": x, "b": x, "scale": s}) for s in (2, 2, 3))
    assert first == again
    assert [line.replace("operand0=2.0", "operand0=3.0") for line in first] == other != first
