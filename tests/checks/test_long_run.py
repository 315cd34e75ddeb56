"""The long mode counts honestly, resumes, and shrinks what fails."""

import numpy as np
import pytest

from nki_kernels_reference import softmax as reference
from tests.checks import long_run
from tests.checks.cases import Case, Random

pytestmark = pytest.mark.simulator_only
RUN = ["--only", "activation_backward", "softmax", "--cases", "10", "--batch", "3"]


def totals(capsys):
    return [int(count) for count in capsys.readouterr().out.splitlines()[-1].split()[1:4]]


def test_shards_make_up_a_run_and_nothing_is_done_twice(tmp_path, capsys):
    journal = tmp_path / "journal"
    run = [*RUN, "--journal", str(journal)]
    assert long_run.main([*run, "--shard", "1", "2"]) == 0
    assert totals(capsys) == [4, 0, 0]
    journal.write_text(journal.read_text() + '\n{"counts": {"pas')
    assert long_run.main(run) == 0
    assert totals(capsys) == [10, 0, 0]
    assert len(long_run.read_journal(journal)) == 4


def test_a_mismatch_is_counted_and_shrunk(monkeypatch, capsys):
    monkeypatch.setattr(reference, "softmax", lambda x: np.full(x.shape, 2.0))
    assert long_run.main(["--only", "softmax", "--cases", "3"]) == 1
    assert "shape=(1, 1), dtype='float32'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("b", "status"),
    [
        (Random((3, 2), "float16"), "passed"),
        (Random((3, 2), "int8"), "refused"),
        (Random((4, 2), "float16"), "failed"),
    ],
)
def test_only_a_documented_refusal_is_not_a_failure(b, status):
    case = Case("matmul", {"a": Random((2, 3), "float16"), "b": b})
    assert long_run.outcome_of(case)[0] == status
