"""The serving example, on a tiny random model. `test_examples.py` runs it on a real one."""

import importlib

import pytest
import torch

from nki_kernels.runtime.launches import recording
from tests.torch.helpers import ROOT

transformers = pytest.importorskip("transformers")


def test_continuous_batching_gives_the_tokens_of_stock_generation(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=97, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, eos_token_id=96,
    )  # fmt: skip
    prompts = [torch.randint(96, (length,)).tolist() for length in (3, 21, 14, 1)]
    with recording() as record:
        importlib.import_module("serve").compare(transformers.LlamaForCausalLM(config), prompts, 4)
    assert capsys.readouterr().out.count("ok: ") == 2
    assert {"decode_kernel", "varlen_kernel"} <= {call.source.name for call in record.calls}
