"""Entry points for nki-library's cross entropy, which takes logits that are already in HBM."""

import nki
import nki.language as nl
from nkilib.experimental.loss.cross_entropy import cross_entropy_backward, cross_entropy_forward


@nki.jit
def forward(logits: nl.NkiTensor, labels: nl.NkiTensor, tokens: int, classes: int) -> tuple:
    return cross_entropy_forward(logits, labels, tokens, classes)


@nki.jit
def backward(
    logits: nl.NkiTensor, labels: nl.NkiTensor, lse: nl.NkiTensor, tokens: int, classes: int
) -> nl.NkiTensor:
    return cross_entropy_backward(logits, labels, lse, "sum", tokens, classes, inplace=False)
