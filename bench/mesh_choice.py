"""How close `mesh=N` comes to the best of all explicit meshes."""

from typing import Any

import nki_kernels as nk
from bench.harness import Section, Table, Target
from bench.peers import Peers
from nki_kernels.ops.registry import OPS
from nki_kernels.sharding.mesh import meshes_within


def _attention(batch: int, heads: int, kv_heads: int, length: int, dim: int) -> dict[str, Any]:
    kv = nk.Spec((batch, kv_heads, length, dim), "bfloat16")
    return {"q": nk.Spec((batch, heads, length, dim), "bfloat16"), "k": kv, "v": kv}


def _decode(batch: int, heads: int, kv_heads: int, keys: int) -> dict[str, Any]:
    cache = nk.Spec((batch, kv_heads, keys, 128), "bfloat16")
    q = nk.Spec((batch, heads, 1, 128), "bfloat16")
    return {"q": q, "k_cache": cache, "v_cache": cache, "lengths": [keys] * batch}


def _matmul(m: int, k: int, n: int) -> dict[str, Any]:
    return {"a": nk.Spec((m, k), "bfloat16"), "b": nk.Spec((k, n), "bfloat16")}


CALLS = [
    (
        "attention",
        "12/12 x 2048 x 64, causal",
        _attention(1, 12, 12, 2048, 64) | {"causal": True},
        16,
    ),
    ("attention", "4/1 x 4096 x 128, causal", _attention(1, 4, 1, 4096, 128) | {"causal": True}, 8),
    ("attention", "1/1 x 4096 x 128", _attention(1, 1, 1, 4096, 128), 4),
    ("attention", "3 x 5/5 x 512 x 64", _attention(3, 5, 5, 512, 64), 8),
    ("decode_attention", "32/8 heads, 16K keys", _decode(1, 32, 8, 16384), 16),
    ("decode_attention", "3 x 8/1 heads, 32K keys", _decode(3, 8, 1, 32768), 8),
    ("decode_attention", "6 x 12/12 heads, 1K keys", _decode(6, 12, 12, 1024), 8),
    ("matmul", "2048 x 2048 x 2048", _matmul(2048, 2048, 2048), 8),
    ("matmul", "16 x 4096 x 14336", _matmul(16, 4096, 14336), 6),
    ("matmul", "128 x 65536 x 128", _matmul(128, 65536, 128), 8),
    ("matmul", "600 x 8192 x 1000", _matmul(600, 8192, 1000), 16),
]


def run(peers: Peers) -> Section:
    section = Section(
        "Choosing a mesh",
        "bf16 on trn2 at LNC 2, with the shards in place. The planner's choice for `mesh=N` "
        "stands beside the fastest of all meshes of up to N devices. Matmuls are M x K x N.",
    )
    rows, ratios = [], dict.fromkeys((name for name, *_ in CALLS), 0.0)
    with nk.using(mode="simulator", target="trn2", lnc=2):
        for name, title, arguments, devices in CALLS:
            op = OPS[name]
            counts = dict.fromkeys(op.mesh, range(1, devices + 1))
            times = {
                mesh: nk.profile(op.function, **arguments, mesh=mesh).latency_us
                for mesh in meshes_within(devices, counts)
            }
            chosen = nk.layout(op.function, **arguments, mesh=devices).mesh
            best = min(times, key=times.__getitem__)
            ratios[name] = max(ratios[name], times[chosen] / times[best])
            us = (f"{times[mesh]:,.0f}" for mesh in (chosen, best))
            rows.append((f"{name}, {title}", devices, chosen, next(us), best, next(us)))
    section.tables.append(Table("Modelled", ("Call", "N", "Chosen", "us", "Best", "us"), rows))
    section.targets += [
        Target(f"`mesh=N` over the best mesh, at worst: {name}", ratio, 1.1, "{:.2f}x", True)
        for name, ratio in ratios.items()
    ]
    return section
