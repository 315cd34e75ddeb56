"""Every kernel of nki-library, against its own reference and at its own test's tolerance."""

import contextlib
import re
import sys

import numpy as np
import pytest

import nki_kernels as nk
from bench.library.cases import CASES, RACE, WAITING
from bench.library.trial import Trial
from bench.peers import LIBRARY_2_29, LIBRARY_MAIN

pytest.importorskip("torch")

# AWS's kernels do some things that are only reported to be unsafe, and torch warns of its tests.
pytestmark = [
    pytest.mark.simulator_only,
    pytest.mark.filterwarnings("ignore::nki_kernels.errors.KernelWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

FIRST = {case.kernels: case for case in reversed(CASES)}
HOST_FUNCTIONS = {"topk"}
"""It has a reference, but only launches `rotational_topk`."""


def kernels_in(tree):
    """What is jitted, is named like its file or has a reference, outside the utilities."""
    texts = {path: path.read_text("utf-8") for path in (tree / "src").rglob("*.py")}
    referenced = set(re.findall(r"^def _?(\w+)_torch_ref", "\n".join(texts.values()), re.M))
    return {
        name
        for path, text in texts.items()
        for jit, name in re.findall(r"^(@nki\.jit(?s:.*?)\n)?def (\w+)", text, re.M)
        if jit or name in referenced or (name == path.stem and path.parent.name != "utils")
        if not name.startswith("_")
    }


@contextlib.contextmanager
def never_called(names):
    """Gives a set that loses each of these names when a function of that name is called."""
    left, before = set(names), sys.getprofile()

    def note(frame, event, argument):
        left.discard(frame.f_code.co_name)
        if not left:
            sys.setprofile(before)

    sys.setprofile(note)
    try:
        yield left
    finally:
        sys.setprofile(before)


@pytest.mark.parametrize("commit", [LIBRARY_MAIN, LIBRARY_2_29])
def test_every_kernel_is_run_or_waits(peers, commit):
    kernels = kernels_in(peers.tree_at("nki-library", commit)) - HOST_FUNCTIONS
    run = {kernel for case in CASES for kernel in case.kernels}
    waiting = {kernel for names in WAITING.values() for kernel in names}
    assert kernels - run == waiting


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=case.name, marks=() if case is FIRST[case.kernels] else pytest.mark.slow
        )
        for case in CASES
    ],
)
def test_it_matches_its_reference(peers, case):
    def judge(trial):
        with never_called(case.kernels) as missed:
            outputs, _ = trial.run()
        return missed, trial.mismatches(outputs)

    assert case.attempt(peers, judge) == (set(), [])


@pytest.mark.parametrize("kernel", ["cumsum", "rmsnorm_quant_kernel"])
def test_a_wrong_result_is_noticed(peers, kernel):
    """The first is compared with an array, the second by a function of its test."""

    def judge_reversed(trial):
        return trial.mismatches(np.flip(trial.run()[0], -2))

    assert FIRST[kernel,].attempt(peers, judge_reversed)


def test_the_race_in_moe_backward_with_one_expert_is_caught(peers):
    with pytest.raises(
        nk.KernelError, match=r"bwmm_bwd_dropless.py:123: .*zeroes a result"
    ) as caught:
        RACE.attempt(peers, Trial.run)
    assert caught.value.rule == "race"
