"""The timing model reproduces the published cost of each mechanism."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels import chips
from nki_kernels.cli.main import main
from nki_kernels.runtime.profiling import Replay
from nki_kernels.sim.timing.constants import FITTED, RANGES

KERNELS = Path(__file__).with_name("kernels.py")
TILE = nk.Spec((128, 512), "bfloat16")
TILE32 = nk.Spec((128, 512), "float32")


def us(name, *args, target="trn2", lnc=1, **kwargs):
    with nk.using(target=target, lnc=lnc):
        return nk.profile(nk.load(f"{KERNELS}:{name}"), *args, **kwargs).latency_us


def ns_per_matmul(x, **options):
    return (us("matmuls", x, 150, **options) - us("matmuls", x, 50, **options)) / 400 * 1e3


@pytest.mark.parametrize(
    ("columns", "dtype", "expected"),
    [(512, "bfloat16", 215), (256, "bfloat16", 110), (512, "float32", 860)],
)
def test_matmuls_issue_at_the_published_interval(columns, dtype, expected):
    assert ns_per_matmul(nk.Spec((128, columns), dtype)) == pytest.approx(expected, rel=0.01)


def test_one_psum_bank_makes_the_matmuls_wait_for_each_copy():
    assert ns_per_matmul(TILE, reuse=True) > 215 + 685 / 4


def test_a_memset_that_a_matmul_overwrites_is_free():
    assert us("matmuls", TILE, 20, zero=True) == us("matmuls", TILE, 20)


def test_the_tensor_engine_starts_at_half_rate():
    with nk.using(target="trn2", lnc=1):
        events = nk.timeline(nk.load(f"{KERNELS}:matmuls"), TILE, 10).events
    times = [event.end - event.start for event in events if event.queue == "tensor"]
    assert times == pytest.approx([430] * 7 + [215] * 33)


@pytest.mark.parametrize(("lnc", "launch"), [(1, 11), (2, 17)])
def test_a_transfer_takes_the_launch_and_its_latency(lnc, launch):
    one = nk.Spec((1, 128, 2), "bfloat16")
    assert us("load_rows", one, lnc=lnc) == pytest.approx(launch + 2, abs=0.1)


def test_small_transfers_go_at_the_rate_of_their_descriptors():
    assert us("load_rows", nk.Spec((101, 128, 2), "bfloat16")) == pytest.approx(73, abs=0.1)


def test_long_runs_reach_the_dma_rate_and_a_pair_shares_hbm():
    x = nk.Spec((100, 128, 8192), "bfloat16")
    assert x.nbytes / (us("load_rows", x) - 13) / 1e3 == pytest.approx(437, rel=0.02)
    assert 2 * x.nbytes / (us("load_rows", x, lnc=2) - 19) / 1e3 == pytest.approx(660, rel=0.02)


def test_short_runs_and_few_partitions_are_slow():
    whole = us("load_rows", nk.Spec((100, 128, 4096), "bfloat16"))
    assert us("load_rows", nk.Spec((100, 32, 16384), "bfloat16")) - 13 > 3.8 * (whole - 13)
    with nk.using(lnc=1):
        kernel = nk.load(f"{KERNELS}:stream")
        x = nk.Spec((128, 4096), "bfloat16")
        short, long = (nk.timeline(kernel, x, 2, width).events[0] for width in (64, 4096))
    assert (short.end - short.start) * 64 > 2 * (long.end - long.start)


def test_a_second_buffer_overlaps_loading_with_compute():
    x = nk.Spec((128, 4096 * 50), "bfloat16")
    compute = 50 * (100 + 4096 / 1.2) / 1e3
    assert us("stream", x, 3, 4096) < compute + 30
    assert us("stream", x, 1, 4096) > 2 * compute


@pytest.mark.parametrize(("other", "loads"), [("sqrt", 9), ("log", 0), ("tanh", 0), ("relu", 0)])
def test_only_a_function_from_another_table_costs_a_load(other, loads):
    added = us("functions", TILE, other) - us("functions", TILE, "exp")
    assert added == pytest.approx(loads * 1.3, abs=loads * 0.1)


def test_independent_instructions_overlap_and_dependent_ones_take_the_reported_time():
    def each_ns(chained):
        return (us("maxima", TILE32, 110, chained) - us("maxima", TILE32, 10, chained)) * 10

    assert each_ns(chained=True) == pytest.approx(685, rel=0.01)
    assert 512 / 0.96 < each_ns(chained=False) < 620


def test_ready_work_overtakes_a_waiting_instruction_unless_the_kernel_forbids_it():
    x = nk.Spec((128, 32768), "bfloat16")
    free, fixed = (us("behind_a_load", x, 20, forbid) for forbid in (False, True))
    assert fixed - free == pytest.approx(20 * 0.596, rel=0.02)


def test_an_instruction_overtakes_only_so_many():
    x = nk.Spec((128, 49152), "float32")
    gain = us("behind_a_load", x, 80, True) - us("behind_a_load", x, 80, False)
    assert gain == pytest.approx((chips.REORDER_WINDOW - 1) * 0.596, rel=0.02)


def test_matmuls_on_other_tiles_of_the_array_run_side_by_side():
    def each_ns(tiles):
        return (us("tiled", TILE, 300, tiles) - us("tiled", TILE, 100, tiles)) * 5

    assert [each_ns(tiles) for tiles in (1, 2, 4)] == pytest.approx([215, 107.5, 53.75], rel=0.02)


def test_a_write_waits_for_every_earlier_read_of_its_bytes():
    with nk.using(target="trn2", lnc=1):
        events = nk.timeline(nk.load(f"{KERNELS}:overwritten"), TILE).events
    *_, write = events
    reads = [event for event in events if event.instruction.name == "activation"]
    assert len(reads) == 20
    assert write.start >= max(event.done for event in reads)


COLUMNS = st.sampled_from((0, 64, 128, 192))
STEPS = st.tuples(
    st.sampled_from(("vector", "scalar", "gpsimd", "dma")),
    COLUMNS,
    COLUMNS,
    st.sampled_from((32, 64, 320)),
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(STEPS, min_size=20, max_size=60))
def test_reordering_never_lets_two_uses_of_the_same_bytes_cross(steps):
    with nk.using(target="trn2", lnc=1):
        _, *events = nk.timeline(nk.load(f"{KERNELS}:copies"), TILE, tuple(steps)).events

    def meet(one, other):
        return one.low < other.high and other.low < one.high

    for early, late in itertools.combinations(events, 2):
        (wrote,), (read,) = early.instruction.writes, early.instruction.reads
        (writes,), (reads,) = late.instruction.writes, late.instruction.reads
        if meet(wrote, reads):
            assert late.start >= early.done
        elif meet(wrote, writes) or meet(read, writes):
            assert late.start >= early.end


def test_a_replay_gives_the_profile_and_follows_each_constant():
    with nk.using(target="trn2", lnc=1):
        replay = Replay(nk.load(f"{KERNELS}:matmuls"), TILE, 20)
    fitted = us("matmuls", TILE, 20)
    assert replay.latency_us(replace(FITTED, launch_ns=0)) == pytest.approx(fitted - 11.05)
    assert replay.latency_us() == fitted
    for name, (low, high) in RANGES.items():
        assert low <= getattr(FITTED, name) <= high


def test_engines_conflict_on_one_psum_bank_and_on_trn1_on_any():
    assert us("two_readers", TILE, True) - us("two_readers", TILE, False) > 25
    on_trn1 = [us("two_readers", TILE, same, target="trn1") for same in (True, False)]
    assert on_trn1[0] == pytest.approx(on_trn1[1], rel=0.02)


def test_a_swap_waits_for_the_later_core():
    added = us("late_partner", TILE, 100, lnc=2) - us("late_partner", TILE, 0, lnc=2)
    assert added == pytest.approx(200 * (170 + 512 / 1.2) / 1e3, rel=0.02)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["profile", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_the_command_names_the_limit_and_the_line_and_writes_both_files(capsys, tmp_path):
    trace, picture = tmp_path / "a [b].json", tmp_path / "engines.png"
    kernel = f"{KERNELS}:matmuls"
    files = ("--timeline", trace, "--picture", picture)
    status, out, _ = run(capsys, kernel, "128x512", "count=30", "--lnc", 1, *files)
    line = 1 + next(i for i, text in enumerate(KERNELS.read_text().split("\n")) if "k > 0" in text)
    assert status == 0
    assert "modelled" in out
    assert "limited by tensor" in out
    assert f"tensor kernels.py:{line}\n" in out
    slices = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert sum(event["name"] == "nc_matmul" for event in slices) == 120
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_command_profiles_an_op_as_json(capsys):
    status, out, _ = run(
        capsys, "matmul", "256x128:fp32", "64x128:fp32", "transpose_b=true", "--json"
    )
    report = json.loads(out)
    assert (status, report["source"], report["flops"]) == (0, "modelled", 2 * 256 * 128 * 64)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere.py:f"], "no such file"),
        ([f"{KERNELS}:absent"], "has no kernel 'absent'"),
        ([f"{KERNELS}:matmuls", "128x512"], "count"),
        ([f"{KERNELS}:matmuls", "128x", "1"], "is no shape"),
        ([f"{KERNELS}:matmuls", "128x512:f64", "1"], "dtype 'f64' is unknown"),
        ([f"{KERNELS}:matmuls", "256x512", "1"], "partitions"),
        (["matmul", "8x8", "8x8", "--timeline", "no/folder/t.json"], "can't write"),
    ],
)
def test_the_command_gives_one_line_for_bad_input(capsys, arguments, cause):
    status, _, err = run(capsys, *arguments)
    assert status == 2
    assert cause in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "mine.py:1: SyntaxError"),
        ("import nki\nimport absent", "mine.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("def f(x):\n    assert x.shape[0] == 1", "mine.py:2: AssertionError: assert x.shape[0]"),
    ],
)
def test_the_command_places_a_fault_in_the_kernels_python(capsys, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    status, _, err = run(capsys, f"{tmp_path / 'mine.py'}:f", "2x2")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


@pytest.mark.parametrize(("step", "scattered"), [(1, False), (16, True)])
def test_the_cost_of_a_scattered_stationary_tile_can_be_varied(step, scattered):
    with nk.using(target="trn2", lnc=1):
        kernel = nk.load(f"{KERNELS}:strided_stationary")
        replay = Replay(kernel, nk.Spec((128, 2048), "bfloat16"), step)
    saved = replay.latency_us() - replay.latency_us(replace(FITTED, scattered_load_cycles=1))
    assert saved == pytest.approx(scattered * 100 * 128 / 2.4e3, rel=0.1)


def test_the_manual_gives_the_range_of_every_open_constant():
    page = (KERNELS.parents[2] / "docs" / "timing-model.md").read_text(encoding="utf-8")
    for name, ends in RANGES.items():
        value, low, high = (f"{round(each, 2):,g}" for each in (getattr(FITTED, name), *ends))
        assert f"| `{name}` | {value} | {low} to {high} |" in page
