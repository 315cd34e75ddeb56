"""Tests for every `--mode`: those that the SDK or a chip must answer, and those on any target."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from tests.cli.running import run
from tests.trainium.helpers import assert_doubled, scaled


@pytest.mark.needs_sdk
@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_every_kernel_compiles(target):
    finished = run(f"compile --quick --target {target}")
    assert finished.status == 0, finished.out


@pytest.mark.needs_chip
def test_a_benchmark_is_measured():
    report = nk.benchmark()(scaled)()
    assert report.source == "measured"
    assert 0 < report.timing.min_us <= report.latency_us <= report.timing.p99_us


@pytest.mark.needs_cores(2)
def test_a_second_core_runs_kernels():
    with nk.using(device=1):
        assert_doubled(scaled())


@given(target=st.sampled_from(["trn1", "trn2", "trn3"]))
def test_a_drawn_target(target):
    with nk.using(target=target):
        assert_doubled(scaled())


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_named_target(target):
    with nk.using(target=target):
        assert_doubled(scaled())
