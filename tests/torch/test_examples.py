"""The examples run, on real models. Each compares itself with stock PyTorch and says "ok" twice."""

import pytest

from tests.torch.helpers import assert_succeeded, python, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "command",
    [
        "generate_text.py openai-community/gpt2",
        "generate_text.py HuggingFaceTB/SmolLM2-135M-Instruct",
        "serve.py --new-tokens 4",
        "classify_image.py",
        "train_llama.py",
        "gemma_gradients.py",
    ],
)
def test_model(command):
    pytest.importorskip("transformers")
    job = python(*f"examples/{command}".split())
    assert_succeeded(job)
    assert job.stdout.count("ok: ") == 2


def test_tensor_parallel():
    job = torchrun(2, "examples/tensor_parallel.py")
    assert_succeeded(job)
    assert job.stdout.count("ok: ") == 4
