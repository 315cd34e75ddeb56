"""A kernel's file in each encoding that editors save, for `profile`, `check` and `nk.load`."""

import pytest

import nki_kernels as nk
from tests.cli.running import refusal, run
from tests.trainium.helpers import KERNELS, X, assert_doubled

pytestmark = pytest.mark.simulator_only

TEXT = KERNELS.read_text().partition("\n\n\n@nki.jit\ndef scaled_as")[0] + "\nNAME = 'Größe'\n"
LAST = TEXT.count("\n")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        f"# coding: cp1252\n{TEXT}".encode("cp1252"),
    ],
    ids=["mark", "windows", "mac", "declared"],
)
def test_what_python_reads_is_read(tmp_path, content):
    (path := tmp_path / "k.py").write_bytes(content)
    assert_doubled(nk.load(f"{path}:scaled")(X, 2.0))
    assert "k.py:18" in run("profile", f"{path}:scaled", "4x6", "2.0").out
    assert run("check", path).status == 0


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        *[(TEXT.encode(f"utf-16{order}"), 1, "UTF-16") for order in ("", "-le", "-be")],
        *[(TEXT.encode(f"utf-32{order}"), 1, "UTF-32") for order in ("", "-le", "-be")],
        (f"\ufeff{TEXT}".encode("utf-16-be"), 1, "UTF-16"),
        (TEXT.encode("cp1252"), LAST, "0xf6 is not utf-8"),
        (f"# coding: ascii\n{TEXT}".encode(), LAST + 1, "0xc3 is not ascii"),
        (f"# coding: ansi-x\n{TEXT}".encode(), 1, "no known encoding"),
        (f"# coding: cp1252\n{TEXT}".encode("utf-8-sig"), 1, "declares cp1252"),
        (f"{TEXT}\0".encode(), LAST + 1, "NUL"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_the_rest_gets_its_place_and_its_cause(tmp_path, content, line, cause):
    (path := tmp_path / "saved.py").write_bytes(content)
    (tmp_path / "user.py").write_text("from saved import scaled")
    with pytest.raises(SyntaxError, match=cause):
        nk.load(f"{path}:scaled")
    checked = run("check", path)
    assert checked.status == 1
    profiled = [refusal("profile", f"{tmp_path / name}.py:scaled") for name in ("saved", "user")]
    for message in (checked.out, *profiled):
        assert f"saved.py:{line}:" in message
        assert cause in message


def test_any_fault_of_a_users_python_is_one_line(tmp_path):
    (path := tmp_path / "k.py").write_text("SIZE = 1 // 0")
    assert "k.py:1: ZeroDivisionError" in refusal("profile", f"{path}:k")
