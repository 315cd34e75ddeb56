"""Every command that the manual shows after a prompt runs as it stands."""

import re
from pathlib import Path

import pytest

from tests.cli.running import run

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"


@pytest.mark.simulator_only
@pytest.mark.parametrize("line", re.findall(r"^\$ nki-kernels (.*)", PAGE.read_text("utf-8"), re.M))
def test_the_command_succeeds(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = run(line)
    assert finished.status == 0, finished.out + finished.err
