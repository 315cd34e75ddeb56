"""A model or a mask that its user has altered still gives what stock gives."""

import copy

import pytest
import torch
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import nki_kernels.torch as nkt
from nki_kernels.torch.models import masks
from tests.models.helpers import batch, stock_model, twins
from tests.torch.helpers import assert_close


class CentredNorm(GemmaRMSNorm):
    def _norm(self, x):
        return super()._norm(x - x.mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("kind", "owner", "name", "value"),
    [
        ("gemma", "model", "norm", CentredNorm(32)),
        ("qwen3", "model.layers.0", "input_layernorm", nn.Identity()),
        ("qwen3", "model.layers.0.self_attn.k_norm", "variance_epsilon", 1.0),
    ],
)
@torch.no_grad()
def test_a_norm_of_another_kind(kind, owner, name, value):
    stock = stock_model(kind)
    setattr(stock.get_submodule(owner), name, value)
    model = nkt.use_kernels(copy.deepcopy(stock))
    assert_close(*(each(**batch(padding=0)).logits for each in (model, stock)))


@pytest.mark.parametrize("large", [1, masks.LARGE_MASK])
@torch.no_grad()
def test_a_mask_that_is_edited_in_place(large, monkeypatch):
    monkeypatch.setattr(masks, "LARGE_MASK", large)
    (model, stock), (tokens, real) = twins("llama"), batch().values()
    stock.set_attn_implementation("sdpa")

    def with_a_prefix(each):
        embeds = each.model.embed_tokens(tokens)
        mask = create_causal_mask(each.config, embeds, real, None)
        mask[..., :6, :6] = True
        return each(tokens, attention_mask=mask).logits

    assert_close(with_a_prefix(model), with_a_prefix(stock))


def test_a_patched_layer_is_explained(monkeypatch):
    model, forward = twins("llama")[0], LlamaDecoderLayer.forward
    assert "patched" not in str(nkt.explain(model))
    monkeypatch.setattr(LlamaDecoderLayer, "forward", lambda *a, **k: forward(*a, **k))
    assert "patched" in str(nkt.explain(model))
