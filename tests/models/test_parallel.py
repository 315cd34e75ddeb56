"""Jobs of two processes, on loopback with gloo. The checks are in parallel_job.py."""

import pytest

from tests.torch.helpers import assert_succeeded, torchrun


@pytest.mark.slow
@pytest.mark.simulator_only
def test_every_rank_agrees_with_stock(tmp_path):
    # CommDebugMode leaves a hook on a module that all Llamas share, so its check goes last.
    checks = "fully_sharded", "data_parallel", "tensor_parallel"
    job = torchrun(2, "-m", "tests.models.parallel_job", tmp_path, *checks)
    assert_succeeded(job)
    assert job.stdout.count("passed ") == 2 * len(checks)
