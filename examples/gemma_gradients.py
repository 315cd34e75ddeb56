"""Compare values and gradients of a small Gemma 2, with its softcap, window, GQA and padding.

python examples/gemma_gradients.py
"""

import copy

import torch
from comparison import OnlyKernels, relative_error, require
from transformers import AutoModelForCausalLM, Gemma2Config

import nki_kernels.torch as nkt

# Large weights and a low cap, so that the softcap changes the result.
CONFIG = Gemma2Config(
    vocab_size=300,
    hidden_size=96,
    intermediate_size=200,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    query_pre_attn_scalar=32,
    sliding_window=40,
    attn_logit_softcapping=2.0,
    initializer_range=0.15,
)


def main() -> None:
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(CONFIG, attn_implementation="eager")
    model = nkt.use_kernels(copy.deepcopy(stock))
    tokens = torch.randint(1, CONFIG.vocab_size, (2, 150))
    real = torch.arange(150) < torch.tensor([[150], [101]])
    batch = {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real, -100)}

    expected = stock(**batch)
    expected.loss.backward()
    with OnlyKernels(), nkt.profile() as launches:
        found = model(**batch)
        found.loss.backward()

    print(launches)
    error = relative_error(found.logits[real], expected.logits[real])
    require(error < 1e-4, f"the logits are within 1e-4 of stock PyTorch's ({error:.1e})")
    pairs = zip(model.parameters(), stock.parameters(), strict=True)
    error = max(relative_error(ours.grad, theirs.grad) for ours, theirs in pairs)
    require(error < 1e-4, f"so is every parameter's gradient ({error:.1e})")


if __name__ == "__main__":
    main()
