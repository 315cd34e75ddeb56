"""How often real models' scores leave the range that attention's guard allows.

It downloads three small models from Hugging Face.
"""

from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import ml_dtypes

import nki_kernels as nk

from .harness import Section, Table
from .peers import MissingPeer, Peers
from .recomputed import Counts, recomputed_parts

MODELS = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
)
TOKENS = 512


@dataclass
class Tally:
    whole: Counts = field(default_factory=Counts)
    heads: int = 0
    failing_heads: int = 0

    def add(self, tensors: list[Any], **options: Any) -> None:
        q, k, v = (x.numpy().astype(ml_dtypes.bfloat16) for x in tensors)
        with recomputed_parts() as counts:
            nk.attention(q, k, v, **options)
        self.whole.parts += counts.parts
        self.whole.again += counts.again
        self.heads += q.shape[1]
        for head in range(q.shape[1] if counts.again else 0):
            own = [head * k.shape[1] // q.shape[1]]
            with recomputed_parts() as alone:
                nk.attention(q[:, [head]], k[:, own], v[:, own], plan={"exact": False}, **options)
            self.failing_heads += alone.again


def _tally(name: str) -> Tally:
    import torch
    from transformers import AttentionInterface, AutoModel, AutoTokenizer
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    tally = Tally()

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        tally.add([q, k, v], causal=module.is_causal, scale=options.get("scaling"))
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    AttentionInterface.register("tallied", attend)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModel.from_pretrained(name, attn_implementation="tallied", dtype=torch.float32)
    except OSError as error:
        raise MissingPeer(f"{name} could not be downloaded: {error}") from error
    tokens = tokenizer(topics["execmodel"], truncation=True, max_length=TOKENS, return_tensors="pt")
    with torch.no_grad(), nk.using(mode="simulator", target="trn2", lnc=1):
        model.eval()(input_ids=tokens["input_ids"])
    return tally


def run(peers: Peers) -> Section:
    tallies = {name: _tally(name) for name in MODELS}
    return Section(
        title="Attention's guard on real models",
        method=(
            f"Each model reads the first {TOKENS} tokens of the chapter on the execution model in "
            "Python's reference. Every layer's q, k and v are rounded to bfloat16 and given to "
            "`nk.attention` in the simulator, on trn2 at LNC 1. At this length a layer is one "
            "[part](../../docs/attention.md#the-guard). The heads of a part that failed were "
            "then run alone."
        ),
        tables=[
            Table(
                "Counted in the simulator",
                ("Model", "Parts", "Computed again", "Heads", "Heads that fail alone"),
                [
                    (name, t.whole.parts, t.whole.again, t.heads, t.failing_heads)
                    for name, t in tallies.items()
                ],
            )
        ],
    )
