"""The suite itself under each `--mode`, with the SDK's double."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.simulator_only, pytest.mark.slow]


def run_pytest(*options):
    tests = Path(__file__).with_name("test_every_mode.py")
    command = [sys.executable, "-m", "pytest", tests, "-qrs", "-k", "not compiles", *options]
    variables = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(command, capture_output=True, text=True, env=variables)


@pytest.mark.parametrize(
    ("mode", "reason"),
    [("baremetal", "this machine's chip is trn2"), ("sdk-simulator", "needs a chip")],
)
def test_what_a_mode_cannot_run_is_skipped_with_a_reason(mode, reason):
    finished = run_pytest("--mode", mode, "--sdk-double")
    assert "4 passed, 1 skipped" in finished.stdout
    assert reason in finished.stdout


def test_a_mode_without_its_chip_stops_the_run(bare_machine):
    finished = run_pytest("--mode", "baremetal")
    assert finished.returncode == pytest.ExitCode.USAGE_ERROR
    assert "needs a Trainium chip" in finished.stderr
