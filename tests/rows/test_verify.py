"""`verify` runs the gradients that take none of their forward pass's results."""

from nki_kernels.ops.registry import OPS
from tests.cli.running import run


def test_verify_passes(tmp_path):
    finished = run("verify --only rms_norm_backward --only rope_backward --report", tmp_path / "r")
    assert finished.status == 0, finished.out
    cases = len(OPS["rms_norm_backward"].cases) + len(OPS["rope_backward"].cases)
    assert f"{cases} passed" in finished.out
