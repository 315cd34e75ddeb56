"""`nk.benchmark`, against the SDK's double, whose times are made up."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.explorer import total_time_us
from nki_kernels.runtime.report import Timing
from tests.trainium.helpers import X, scaled

pytestmark = pytest.mark.simulator_only


def test_without_a_chip_the_report_is_modelled_and_says_so(tmp_path):
    report = nk.benchmark(warmup=1, iters=2)(scaled)()
    assert report == nk.profile(scaled)
    assert (report.source, report.timing) == ("modelled", None)
    with pytest.warns(UserWarning, match="no NEFF"):
        nk.benchmark(keep=tmp_path)(scaled)()


def test_the_statistics_are_of_the_slower_core_in_each_run(double):
    host = double(durations_ms=[[0.1, 0.5], [0.2, 0.1], [0.25, 0.125]])
    report = nk.benchmark(warmup=7, iters=3)(scaled)()
    assert report.timing == Timing(
        median_us=250, p99_us=500, min_us=200, spread_us=300, iterations=3
    )
    assert (report.source, report.latency_us) == ("measured", 250)
    assert report.modelled_us == nk.profile(scaled).latency_us
    assert host.events("benchmark")[0]["warmup"] == 7


def test_launches_add_up_on_a_core_and_overlap_across_cores(double):
    double()

    def three_launches(x):
        scaled(scaled(x))
        with nk.using(device=1):
            scaled(x)

    report = nk.benchmark(0, 2)(three_launches)(nk.Spec.of(X))
    assert (report.latency_us, report.devices_us) == (500, (500, 250))


@pytest.mark.parametrize(
    ("runtime", "program"),
    [("nrtpy:Nrtpy", "neuron-ls"), (None, "neuron-profile")],
)
def test_the_neff_and_the_profile_can_be_kept(double, tmp_path, runtime, program):
    double(runtime=runtime, programs=[program])
    report = nk.benchmark(2, 1, keep=tmp_path / "a b; c")(scaled)()
    assert (report.source, report.latency_us) == ("measured", pytest.approx(250))
    kept = sorted(path.name for path in (tmp_path / "a b; c").iterdir())
    assert kept == ["0-scaled.neff", "0-scaled.ntff"]


@pytest.mark.parametrize("durations", [[], [0.1, 0.1, 0.1], [0.1, 0.0]])
def test_odd_durations_are_an_error_and_not_the_modelled_time(double, durations):
    double(durations_ms=[durations])
    with pytest.raises(RuntimeError, match="runtime reported"):
        nk.benchmark()(scaled)()


def test_an_odd_summary_is_an_error_and_not_the_modelled_time(double):
    double(runtime=None, summary="panic: runtime error")
    with pytest.raises(RuntimeError, match=r"no usable total_time.*panic"):
        nk.benchmark(1, 1)(scaled)()


def test_with_nothing_to_time_by_the_error_names_the_package(double, monkeypatch):
    double(runtime=None)
    monkeypatch.setattr("nki_kernels.runtime.explorer.PROGRAMS", ("not-installed",))
    with pytest.raises(RuntimeError, match="aws-neuronx-tools"):
        nk.benchmark(1, 1)(scaled)()


@pytest.mark.parametrize(
    "output",
    [
        '{"n_1": {"total_time": 0.002}}',
        'INFO {reading}\r\n{\r\n"n_1": {"total_time": 2e-3}}\r\nINFO done',
        '{"total_time": 0.002}',
        '{"n_1": {"total_time": 0.001}, "n_2": {"total_time": 0.002}}',
    ],
)
def test_the_summary_is_read_in_seconds(output):
    assert total_time_us(output) == 2000


@pytest.mark.parametrize(
    "output",
    ["", "{}", "[1]", '{"n": 1}', '{"n": {}}', '{"n": {"total_time": 0.1']
    + [f'{{"n": {{"total_time": {time}}}}}' for time in ("0", "-1", "NaN", "null", '"1"', "true")],
)
def test_a_summary_without_a_positive_time_is_refused(output):
    with pytest.raises(RuntimeError, match="total_time"):
        total_time_us(output)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"iters": 0}, ValueError, "iters=0 is too small"),
        ({"warmup": -1}, ValueError, "warmup=-1 .* at least 0"),
        ({"iters": 2.5}, TypeError, "iters=2.5 is not an integer"),
        ({"warmup": np.matmul}, TypeError, r"nk.benchmark\(\)\(fn\)"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        nk.benchmark(**settings)
