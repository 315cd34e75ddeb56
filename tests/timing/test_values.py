"""A profile prices run-time loops and gathers, by the integers that it is given."""

from pathlib import Path

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.profiling import Replay
from nki_kernels.sim.looping import every_iteration

KERNELS = Path(__file__).with_name("kernels.py")
ROWS = nk.Spec((8 * 128, 1024), "bfloat16")
TABLE = nk.Spec((100_000, 2048), "bfloat16")


def profile(name, *args, **kwargs):
    with nk.using(target="trn2", lnc=1):
        return nk.profile(nk.load(f"{KERNELS}:{name}"), *args, **kwargs)


def count(value):
    return np.array([[value]], np.int32)


def test_an_iteration_costs_10_us_and_overlaps_no_other():
    looped = [profile("row_blocks", ROWS, count(n)) for n in (2, 6)]
    unrolled = [profile("row_blocks", ROWS, count(0), n).latency_us for n in (2, 6)]
    assert [report.iterations for report in looped] == [2, 6]
    each, unrolled_each = (looped[1].latency_us - looped[0].latency_us) / 4, np.ptp(unrolled) / 4
    assert each == pytest.approx(unrolled_each + 10 + 2, abs=0.3)
    assert not looped[0].assumptions


@pytest.mark.parametrize("nested", [False, True])
def test_one_iteration_of_a_fixed_loop_stands_for_the_others(nested):
    kernel = nk.load(f"{KERNELS}:every_row_block")[1]
    with every_iteration():
        whole_us = Replay(kernel, ROWS, 8, nested).latency_us()
    one, few, sampled = (profile("every_row_block", ROWS, n, nested) for n in (1, 2, 8))
    assert sampled.latency_us == pytest.approx(whole_us)
    for field in ("instructions", "iterations", "flops", "hbm_bytes"):
        assert getattr(sampled, field) == 4 * getattr(few, field)
    for engine, busy in sampled.busy_us.items():
        assert busy == pytest.approx(7 * few.busy_us[engine] - 6 * one.busy_us[engine])


def test_a_spec_is_taken_at_its_worst_case_and_the_report_says_so():
    worst = profile("row_blocks", ROWS, nk.Spec((1, 1), "int32"))
    assert worst.latency_us == profile("row_blocks", ROWS, count(8)).latency_us
    assert "assumed" in str(worst)
    assert "8 iterations" in worst.to_dict()["assumptions"][0]
    assert profile("row_blocks", ROWS, count(1)).iterations == 1


def test_each_launch_has_the_values_that_its_array_held_then():
    kernel, held = nk.load(f"{KERNELS}:row_blocks"), count(1)

    def twice():
        kernel(ROWS, held)
        held[...] = 3
        kernel(ROWS, held)

    with nk.using(target="trn2", lnc=1):
        assert nk.profile(twice).iterations == 4


def test_the_roofline_of_a_gather_counts_the_rows_that_it_reads():
    rows = nk.Spec((128, 40), "int32")
    report = profile("gather", TABLE, rows)
    assert report.least_hbm_bytes == report.hbm_bytes == rows.size * 4096 + rows.nbytes
    assert 0.85 < report.roofline_share < 1


def test_skipped_rows_cost_no_bytes():
    rows = np.arange(128 * 40, dtype=np.int32).reshape(128, 40)
    full = profile("gather", TABLE, rows, skip=True)
    rows[:, 10:] = TABLE.shape[0]
    quarter = profile("gather", TABLE, rows, skip=True)
    assert quarter.hbm_bytes == 128 * 10 * 4096 + rows.nbytes
    assert quarter.latency_us < 0.75 * full.latency_us
    assert profile("gather", TABLE, nk.Spec.of(rows), skip=True).latency_us == full.latency_us


def test_gpsimd_makes_the_descriptors_of_a_gather():
    report = profile("gather", nk.Spec((1000, 16), "bfloat16"), nk.Spec((128, 100), "int32"))
    assert report.busy_us["gpsimd"] == pytest.approx(100 * (0.56 + 128 * 0.00074))
