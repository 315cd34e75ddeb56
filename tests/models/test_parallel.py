"""Jobs of two processes, on loopback with gloo. The checks are in parallel_job.py."""

import pytest

from tests.torch.helpers import assert_succeeded, torchrun


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize("check", ["tensor_parallel", "fully_sharded"])
def test_every_rank_agrees_with_stock(check, tmp_path):
    job = torchrun(2, "-m", "tests.models.parallel_job", tmp_path, check)
    assert_succeeded(job)
    assert job.stdout.count("passed ") == 2
