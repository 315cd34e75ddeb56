"""Running the command line within the test's process."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from nki_kernels.cli.main import main


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


def run(line, *more):
    """`nki-kernels` with the words of `line`, and then `more` as they are."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main([*line.split(), *map(str, more)])
    return Finished(ended.value.code, out.getvalue(), err.getvalue())


def refusal(line, *more):
    """The one line with which a command refuses."""
    finished = run(line, *more)
    assert (finished.status, finished.out) == (2, "")
    (message,) = finished.err.splitlines()
    return message
