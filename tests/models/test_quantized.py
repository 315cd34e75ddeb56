"""A quantized model among transformers' saving, loading and tying."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nki_kernels.torch as nkt
from tests.models.helpers import stock_model


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_saved_model_loads_by_the_manuals_steps_and_never_as_floats(kind, tmp_path):
    model = nkt.quantize_linears(stock_model(kind, tie_word_embeddings=True).bfloat16(), "int8")
    model.tie_weights()
    assert isinstance(model.lm_head.weight, nkt.Quantized)
    model.save_pretrained(tmp_path, save_original_format=False)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    config = transformers.AutoConfig.from_pretrained(tmp_path)
    loaded = nkt.quantize_linears(transformers.AutoModelForCausalLM.from_config(config), "int8")
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_with_only_its_layers_quantized_never_loads_as_floats(tmp_path):
    model = stock_model("llama").bfloat16()
    nkt.quantize_linears(model.model.layers, "int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
