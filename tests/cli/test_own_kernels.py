"""`profile` and `check` on a kernel of NKI 0.7 with a run-time loop."""

import numpy as np
import pytest

from tests.cli.running import refusal, run
from tests.timing.test_values import KERNELS

pytestmark = pytest.mark.simulator_only

PROFILE = ("profile --lnc 1", f"{KERNELS}:row_blocks", "1024x8")


def test_an_array_with_values_is_a_list_or_a_file(tmp_path):
    np.save(tmp_path / "count.npy", np.array([[5]], np.int32))
    given = ("[[3]]", f"count={tmp_path / 'count.npy'}", "1x1:int32")
    assert [run(*PROFILE, each, "--json").json["iterations"] for each in given] == [3, 5, 8]


@pytest.mark.parametrize("text", ["[[1.5]]", "[[1], []]", "[[1", f"[[{2**31}]]"])
def test_other_lists_are_refused(text):
    assert "a list of int32" in refusal(*PROFILE, text)


@pytest.mark.parametrize("content", [b"", b"1,2,3,4,5,6,7,8"])
def test_a_file_that_holds_no_array_is_named(tmp_path, content):
    (path := tmp_path / "count.npy").write_bytes(content)
    assert "count.npy' is no array" in refusal(*PROFILE, path)


def test_a_type_error_within_a_kernel_has_its_place():
    assert "kernels.py:" in refusal(*PROFILE, "[[3]]", "unrolled=0.5")


def test_a_report_says_when_no_engine_is_busy():
    assert "limited by dma, but mostly waiting" in run(*PROFILE, "[[3]]").out


def test_check_mentions_the_tracer_if_that_would_help(tmp_path):
    assert "pass --frontend tracer" in run("check", KERNELS).err
    (path := tmp_path / "k.py").write_text("import nki\n@nki.jit\ndef k(x):\n    return y\n")
    finished = run("check", path)
    assert finished.status == 1
    assert "--frontend" not in finished.err
