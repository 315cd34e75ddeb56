"""`matmul_chain`, beside two calls of `matmul`."""

from typing import Any

import nki_kernels as nk
from bench.harness import Section, Table, Target
from bench.peers import Peers

SHAPES = {
    "GPT-2's MLP": (1024, 768, 3072, 768),
    "ViT-B's MLP": (197, 768, 3072, 768),
    "An MLP of Llama-3-8B's size": (1024, 4096, 14336, 4096),
    "The same, decoding": (16, 4096, 14336, 4096),
    "A rank-64 adapter": (4096, 4096, 64, 4096),
    "A narrow MLP": (8192, 128, 512, 128),
    "Squares": (2048, 2048, 2048, 2048),
}


def two_calls(a: Any, b0: Any, b1: Any, activation: str) -> Any:
    return nk.matmul(nk.matmul(a, b0, activation=activation), b1)


def run(peers: Peers) -> Section:
    rows, targets = [], []
    for lnc in (1, 2):
        gains = []
        for name, sizes in SHAPES.items():
            operands = [nk.Spec(sizes[start : start + 2], "bfloat16") for start in range(3)]
            with nk.using(target="trn2", lnc=lnc):
                chain = nk.profile(nk.matmul_chain, *operands, activation="gelu")
                apart = nk.profile(two_calls, *operands, activation="gelu")
            gains.append(apart.latency_us / chain.latency_us)
            rows.append(
                (
                    name,
                    " x ".join(map(str, sizes)),
                    lnc,
                    f"{chain.latency_us:.0f}",
                    f"{chain.flops / chain.latency_us / 1e6:.1f}",
                    f"{chain.roofline_share:.0%}",
                    f"{apart.latency_us:.0f}",
                    f"{gains[-1]:.2f}x",
                )
            )
        targets.append(Target(f"Least gain on two calls, LNC {lnc}", min(gains), 1.0, "{:.3f}x"))
    columns = ("Work", "M x K x H x N", "LNC", "Chain (us)", "TFLOP/s", "Of roofline")
    return Section(
        "Chained matmuls",
        "`gelu(a @ b0) @ b1` in bfloat16 on trn2, as one `matmul_chain` and as two calls of "
        "`matmul`, the first with the activation fused. The chain saves a launch and the middle's "
        "trip through HBM, so it gains least where the tensor engine is the limit anyway.",
        tables=[Table("One kernel or two (modelled)", (*columns, "Two calls (us)", "Gain"), rows)],
        targets=targets,
    )
