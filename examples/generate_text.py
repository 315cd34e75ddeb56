"""Generate text from a left-padded batch on the kernels, and compare with stock PyTorch.

python examples/generate_text.py [openai-community/gpt2 | HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse

import torch
from comparison import OnlyKernels, relative_error, require
from transformers import AutoModelForCausalLM, AutoTokenizer

import nki_kernels.torch as nkt

PROMPTS = [
    "The capital of France is",
    "A matrix can be multiplied quickly by cutting it into tiles, and",
]
NEW_TOKENS = 16


@torch.no_grad()
def main(name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def logits_and_tokens() -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(**batch).logits[batch.attention_mask.bool()]
        tokens = model.generate(
            **batch,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )
        return logits, tokens

    stock_logits, stock_tokens = logits_and_tokens()
    nkt.use_kernels(model)
    with OnlyKernels(), nkt.profile() as launches:
        logits, tokens = logits_and_tokens()

    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(repr(text))
    print(launches)
    error = relative_error(logits, stock_logits)
    require(error < 1e-3, f"the logits are within 1e-3 of stock PyTorch's ({error:.1e})")
    require(torch.equal(tokens, stock_tokens), f"the {NEW_TOKENS} greedy tokens are the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="name or folder")
    main(parser.parse_args().model)
