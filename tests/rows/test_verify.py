"""`verify` runs the gradients that take none of their forward pass's results."""

from tests.cli.running import run


def test_verify_passes(tmp_path):
    finished = run("verify --only rms_norm_backward --only rope_backward --report", tmp_path / "r")
    assert finished.status == 0, finished.out
    assert "2 passed" in finished.out
