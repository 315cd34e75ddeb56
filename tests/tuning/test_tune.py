"""`nk.tune` and `nki-kernels tune`: the search, and later calls using what it found."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.cli.main import main
from nki_kernels.core.op import Planner
from nki_kernels.ops.matmul import matmul_plan
from nki_kernels.ops.registry import OPS
from nki_kernels.tuning import cache
from nki_kernels.tuning import tune as tune_module
from nki_kernels.tuning.lookup import Choice, tuned
from nki_kernels.tuning.search import search

pytestmark = [pytest.mark.usefixtures("cache_folder"), pytest.mark.simulator_only]
A, B = nk.Spec((256, 512), "bfloat16"), nk.Spec((512, 600), "bfloat16")


@dataclasses.dataclass(frozen=True)
class Plan:
    x: int
    y: int


def search_grid(budget, told=None, broken=None):
    """A planner that prices by x + y, where the fastest plan is really (1, 9)."""
    plans = sorted((Plan(x, y) for x in range(10) for y in range(10)), key=lambda p: p.x + p.y)

    def time():
        plan = tuned(Choice("grid", (), plans[0], (), lambda: plans))
        if plan == broken:
            raise RuntimeError("does not compile")
        return SimpleNamespace(latency_us=1 + 9 * abs(plan.x - 1) + 9 - plan.y, source="modelled")

    return search(time, budget, True, lambda *state: None if told is None else told.append(state))


def test_the_search_finds_what_the_prices_misjudge():
    told = []
    result = search_grid(30, told)
    assert (result.plan, result.planner_plan, result.speedup) == (Plan(1, 9), Plan(0, 0), 19)
    assert told == [(done, 30) for done in range(1, 31)]
    assert len({trial.plan for trial in result.trials}) == 30


@pytest.mark.parametrize(("budget", "tried"), [(1, 1), (None, 100), (1000, 100)])
def test_the_budget_bounds_the_trials(budget, tried):
    result = search_grid(budget)
    assert (len(result.trials), result.legal_plans) == (tried, 100)
    assert result.plan == result.trials[0].plan


def test_a_plan_that_fails_is_skipped():
    with pytest.warns(nk.TuningWarning, match="does not compile"):
        result = search_grid(None, broken=Plan(1, 9))
    assert (result.plan, len(result.trials)) == (Plan(1, 8), 99)


def test_each_trial_is_the_time_of_its_plan():
    result = nk.tune(nk.matmul, A, B, trials=5)
    assert result.source == "modelled"
    assert (
        result.latency_us == min(trial.latency_us for trial in result.trials) <= result.planner_us
    )
    for trial in result.trials:
        assert nk.profile(nk.matmul, A, B, plan=trial.plan).latency_us == trial.latency_us
    assert matmul_plan(A, B) == result.plan


def test_a_measured_winner_is_used_later_and_computes_the_same(monkeypatch):
    times = iter([9.0, 8.0, 1.0, 7.0])

    def stand_in(op):
        def measure(*args, **options):
            report = nk.profile(op, *args, **options)
            return dataclasses.replace(report, latency_us=next(times), source="measured")

        return measure

    monkeypatch.setattr(tune_module, "benchmark", lambda: stand_in)
    a, b = np.ones(A.shape, A.dtype), np.ones(B.shape, B.dtype)
    planned = matmul_plan(a, b)
    with nk.using(mode="baremetal"):
        result = nk.tune(nk.matmul, A, B, trials=4)
    assert (result.source, result.speedup) == ("measured", 9)
    assert matmul_plan(a, b) == result.plan != planned
    assert (nk.matmul(a, b) == 512).all()

    cache.cache_file().write_text("{")
    with pytest.warns(nk.TuningWarning):
        assert (nk.matmul(a, b) == 512).all()
    assert matmul_plan(a, b) == planned


def test_pins_stay_pinned_and_unsaved_results_leave_no_file(cache_folder):
    result = nk.tune(nk.matmul, A, B, split_k=2, trials=4, save=False)
    assert {trial.plan.split_k for trial in result.trials} == {2}
    assert result.cache_file is None
    assert not cache_folder.exists()


def test_attention_and_its_kin_can_be_tuned():
    q, lse = nk.Spec((1, 2, 512, 64), "bfloat16"), nk.Spec((1, 2, 512), "float32")
    for call in (
        (nk.attention, q, q, q),
        (nk.attention_backward, q, q, q, q, lse, q),
        (nk.decode_attention, q[:, :, :1], q, q, np.int32([512])),
    ):
        result = nk.tune(*call, trials=3)
        assert len(result.trials) > 1
        assert nk.profile(*call).latency_us == result.latency_us


def test_the_progress_bar(capsys):
    nk.tune(nk.matmul, A, B, trials=3, progress=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((A, B), {}, TypeError, "the op first"),
        ((nk.matmul, A, B), {"trials": 0}, ValueError, "trials"),
        ((nk.matmul, A, A), {}, ValueError, "512"),
        ((nk.matmul, A[:0], B), {}, ValueError, "nothing to tune"),
    ],
)
def test_bad_requests(args, options, error, words):
    with pytest.raises(error, match=words):
        nk.tune(*args, **options)


def run(capsys, line):
    with pytest.raises(SystemExit) as ended:
        main(["tune", *line.split()])
    return ended.value.code, *capsys.readouterr()


def test_the_command_tunes_what_the_op_then_looks_up(capsys):
    line = "--shape 256x512x600 --shape 2x8x8x8 --transpose-b --bias fp32 --trials 3 --json"
    status, out, _ = run(capsys, line)
    first, second = json.loads(out)["results"]
    assert (status, first["source"], second["shape"]) == (0, "modelled", "2x8x8x8")
    text = cache.cache_file().read_text()
    cache.cache_file().write_text(
        text.replace(json.loads(text)["entries"][0]["kernel_version"], "0")
    )
    with pytest.warns(nk.TuningWarning, match="another version"):
        matmul_plan(A, B.transpose(), transpose_b=True, bias=nk.Spec((600,), "float32"))


OPTIONS = {
    "matmul": "--shape 8x256x256 --transpose-b --quantize int8",
    "attention": "--shape 1x2x256x64 --kv-heads 1 --causal",
    "attention_backward": "--shape 1x2x256x64 --kv-heads 1 --causal",
    "varlen_attention": "--shape 2x2x100x64 --kv-heads 1 --causal",
    "decode_attention": "--shape 2x2x1x64 --kv-heads 1 --keys 512",
    "matmul_chain": "--shape 64x64x256x64 --activation relu --mesh m=2",
    "gated_mlp": "--shape 8x64x300 --norm --residual bf16 --quantize fp8 --block 128",
    "softmax": "--shape 100x100",
}


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if isinstance(op.plans, Planner)])
def test_the_command_tunes_every_op_that_has_choices(op, capsys):
    status, out, _ = run(capsys, f"{op.replace('_', '-')} {OPTIONS[op]} --trials 2")
    assert status == 0
    assert "us modelled" in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--shape 8x8", "MxKxN"),
        ("--shape 8x8x8 --causal", "--causal is not an option of matmul"),
        ("rms-norm --shape 8x8", "rms-norm is planned by a rule of thumb"),
        ("softmax --shape 8x8 --quantize fp8", "--quantize is not an option of softmax"),
        ("gated-mlp --shape 8x8x8 --block 128", "add --quantize"),
        ("conv --shape 8x8x8", "op 'conv' is unknown"),
    ],
)
def test_the_command_refuses_in_one_line(line, words, capsys):
    status, out, err = run(capsys, line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_the_command_takes_the_options_of_the_matmul_command(capsys):
    assert (
        run(capsys, "--shape 256x512x600 --scale 0.5 --bias random --mesh 2x1 --trials 2")[0] == 0
    )
    (entry,) = json.loads(cache.cache_file().read_text())["entries"]
    for part in ('"m": 128', '"scale": "number"', '"dtype": "float32"'):
        assert part in entry["key"]["problem"]
