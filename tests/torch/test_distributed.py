"""Real jobs of 2 and 4 processes, on loopback with gloo. The checks are in distributed_job.py."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_succeeded, torchrun

pytestmark = pytest.mark.simulator_only

JOB = ("-m", "tests.torch.distributed_job")
ALL = "matmul rounding every_placement heads decode softmax norm rope chain mlp qkv residual ring"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "checks"),
    [
        (2, f"{ALL} quantized compiled"),
        (4, "grouped cross_entropy experts"),
        (4, f"{ALL} two_dimensions"),
    ],
)
def test_every_rank_passes(processes, checks):
    job = torchrun(processes, *JOB, *checks.split())
    assert_succeeded(job)
    assert job.stdout.count("passed ") == processes * len(checks.split())


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_a_rank_that_dies_ends_the_job_with_an_error(processes):
    job = torchrun(processes, *JOB, "death")
    assert job.returncode != 0
    assert "exitcode  : 7" in job.stderr
    assert "passed" not in job.stdout


@pytest.mark.parametrize(("length", "ranks"), [(16, 2), (150, 4), (3, 4)])
def test_zigzag_holds_every_token_once(length, ranks):
    held = [nkt.zigzag_positions(length, rank, ranks) for rank in range(ranks)]
    assert sorted(torch.cat(held).tolist()) == list(range(length))


def test_zigzag_balances_causal_work():
    assert len({nkt.zigzag_positions(64, rank, 4).sum().item() for rank in range(4)}) == 1


def test_a_ring_without_a_process_group_is_a_clear_error():
    with pytest.raises(RuntimeError, match="init_process_group"):
        nkt.ring_attention(*[torch.ones(1, 1, 4, 8)] * 3)
