"""Real weights, and the benchmarks' shapes with their values."""

import numpy as np
import pytest
from safetensors import safe_open

import nki_kernels as nk
from tests.matmul.helpers import BF16, assert_right, checked_matmul, random

pytestmark = pytest.mark.slow

PROMPT = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]


@pytest.fixture(scope="module")
def gpt2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"GPT-2's weights can't be downloaded: {error}")
    with safe_open(path, "numpy") as weights:
        names = ("wte.weight", "h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.bias")
        return [weights.get_tensor(name) for name in names]


def test_gpt2s_embedding_times_its_c_fc(gpt2):
    embedding, weight, _ = (tensor.astype(BF16) for tensor in gpt2)
    checked_in_panels(embedding, weight)


def test_gpt2s_c_fc_layer_in_float32(gpt2):
    embedding, weight, bias = gpt2
    checked_matmul(embedding[:1000], weight, bias=bias, activation="gelu_tanh")


def test_gpt2s_logits_in_float32(gpt2):
    embedding = gpt2[0]
    assert checked_matmul(embedding[PROMPT], embedding, transpose_b=True).shape == (10, 50257)


@pytest.mark.parametrize(("k", "m", "n"), [(1024, 4096, 2048), (8192, 4096, 8192)])
def test_uniform_float16(k, m, n):
    rng = np.random.default_rng(0)
    a, b = (rng.random((k, size), np.float32).astype(np.float16) for size in (m, n))
    expected = a.T.astype(np.float32) @ b.astype(np.float32)
    got = nk.matmul(a, b, transpose_a=True)
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(
    ("m", "k", "n", "split_k"),
    [
        (512, 32768, 8192, 8),
        (1024, 28672, 8192, None),
        (3072, 4096, 3072, 2),
        (4096, 4096, 4096, None),
        (128, 65536, 128, None),
    ],
)
def test_float32_results(m, k, n, split_k):
    checked_matmul(random((m, k)), random((k, n), seed=1), out_dtype="float32", split_k=split_k)


def checked_in_panels(a, b):
    """The reference of a tall result is compared a panel at a time, to bound its memory."""
    got = nk.matmul(a, b)
    for top in range(0, len(a), 4096):
        assert_right(got[top : top + 4096], a[top : top + 4096], b)
