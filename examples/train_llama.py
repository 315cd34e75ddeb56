"""Train a small Llama in bfloat16 on the kernels, beside the same model on stock PyTorch.

python examples/train_llama.py
"""

import copy
import pydoc_data.topics

import torch
from comparison import OnlyKernels, require
from transformers import LlamaConfig, LlamaForCausalLM

import nki_kernels.torch as nkt

STEPS, BATCH, LENGTH = 20, 2, 96
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=344,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)


def train(model: torch.nn.Module) -> list[float]:
    """Learn to predict the next byte of Python's reference manual, and return each step's loss."""
    text = pydoc_data.topics.topics["types"].encode()[: STEPS * BATCH * LENGTH]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for tokens in torch.tensor(list(text)).reshape(STEPS, BATCH, LENGTH):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    stock = LlamaForCausalLM(CONFIG).to(torch.bfloat16)
    model = nkt.use_kernels(copy.deepcopy(stock))
    stock_losses = train(stock)
    with OnlyKernels(), nkt.profile() as launches:
        losses = train(model)

    print("step  kernels   stock")
    pairs = list(zip(losses, stock_losses, strict=True))
    for step, (ours, theirs) in enumerate(pairs, 1):
        print(f"{step:4}  {ours:7.4f} {theirs:7.4f}")
    print(launches)
    gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    require(losses[-1] < 0.75 * losses[0], "the loss falls by more than a quarter")
    require(gap < 0.01, f"every loss is within 1% of stock PyTorch's ({gap:.2%})")


if __name__ == "__main__":
    main()
