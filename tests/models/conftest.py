"""These tests need PyTorch and transformers, and use one thread."""

import functools

import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)
pytest.importorskip("transformers")


@pytest.fixture
def compile_whole():
    """All models of a family share their code, and so its limit of graphs."""
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
