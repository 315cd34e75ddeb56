"""Ctrl-C gives one line and status 130, whenever it comes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STARTS = {
    "script": "from nki_kernels.cli.main import main; sys.exit(main())",
    "module": "import runpy; runpy.run_module('nki_kernels', run_name='__main__')",
}
AT_EVENT = """
def press(event, details):
    if event == {!r} and {!r} in str(details[0]) and not pressed:
        pressed.append(True)
        signal.raise_signal(signal.SIGINT)
pressed = []
sys.addaudithook(press)
"""


def start(how, preamble, *arguments):
    code = f"import signal, sys\n{preamble}\n{STARTS[how]}"
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def assert_interrupted(done):
    assert (done.returncode, done.stderr.strip()) == (130, "interrupted")


@pytest.mark.parametrize("how", STARTS)
@pytest.mark.parametrize("module", ["cli.application", "numpy._core", "nki_kernels.sim"])
def test_while_importing(how, module):
    assert_interrupted(start(how, AT_EVENT.format("import", module), "doctor"))


def test_nothing_slow_is_imported_before_ctrl_c_is_handled():
    code = "import sys, signal, re, runpy, collections.abc; before = set(sys.modules)\n"
    code += "import nki_kernels.cli.main; print(*sorted(set(sys.modules) - before))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["nki_kernels", "nki_kernels.cli", "nki_kernels.cli.main"]


def test_while_writing_no_draft_is_left(tmp_path):
    at_rename = AT_EVENT.format("os.rename", ".part")
    assert_interrupted(
        start("module", at_rename, "softmax", "--shape=2x2", "-o", tmp_path / "y.npy")
    )
    assert not list(tmp_path.iterdir())


def test_when_a_library_turns_it_into_another_error(tmp_path):
    (tmp_path / "k.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n    raise SystemError from None"
    )
    done = start("script", "", "profile", f"{tmp_path / 'k.py'}:k")
    assert done.returncode == 130
    assert "Traceback" not in done.stderr


def test_while_exiting():
    at_exit = "import atexit; atexit.register(signal.raise_signal, signal.SIGINT)"
    assert_interrupted(start("script", at_exit, "doctor"))


def test_a_job_that_ignores_it_goes_on():
    ignoring = "signal.signal(signal.SIGINT, signal.SIG_IGN)" + AT_EVENT.format("import", "numpy")
    assert start("script", ignoring, "--help").returncode == 0
