"""The backward pass of attention against nki-library's `attention_bwd`."""

from functools import partial
from typing import Any

import nki_kernels as nk
from bench.attention import Shape
from bench.harness import LIBRARY, Job, Plot, Section, Table, Target, bars, fastest
from bench.peers import Peers
from bench.tuning import planner_gaps
from nki_kernels.chips import TRN2
from nki_kernels.core.costs import dma_ns, launch_ns

PEER = "src/nkilib_src/nkilib/core/attention/attention_bwd.py"
SPEEDUP = 1.6

TARGETED = (Shape(4, 1, 4096, 128, True), Shape(1, 1, 8192, 128, False))
PEAK_SHARE = 0.85
RELEASED_US = {Shape(12, 12, 1024, 64, True): 211.2, Shape(48, 48, 128, 64, False): 90.3}
"""The kernel of release 0.1.0 in this timing model: blocks of 512, and short heads in fours."""
OTHERS = (
    Shape(1, 1, 2048, 128, False),
    *RELEASED_US,
    Shape(2, 1, 2048, 256, True),
    Shape(8, 2, 4096, 128, True, lnc=2),
)


def run(peers: Peers) -> Section:
    shapes = TARGETED + OTHERS
    reports = [ours(shape).profile() for shape in shapes]
    others = [theirs(shape, peers).profile() for shape in shapes]
    speedups = [peer.latency_us / own.latency_us for own, peer in zip(reports, others, strict=True)]
    rows = [
        (shape, f"{own.latency_us:,.0f}", f"{peer.latency_us:,.0f}", f"{speedup:.2f}x",
         f"{own.peak_share:.0%}", own.limiting_engine)
        for shape, own, peer, speedup in zip(shapes, reports, others, speedups, strict=True)
    ]  # fmt: skip
    by_shape = dict(zip(shapes, reports, strict=True))
    options, option_targets = options_table()
    biases, bias_targets = bias_table()
    gaps, gap_target = planner_gaps("Backward", {shape: ours(shape) for shape in OTHERS[:-1]})

    def draw(figure: Any) -> None:
        shares = [100 * own.peak_share for own in reports]
        peer_shares = [share / speedup for share, speedup in zip(shares, speedups, strict=True)]
        series: dict[str, Any] = {"nk.attention_backward": shares, "attention_bwd": peer_shares}
        bars(figure.add_subplot(), list(map(str, shapes)), series, "% of bf16 peak, modelled")

    columns = ("Heads / key heads x length x dim", "Ours, µs", "`attention_bwd`, µs", "Speed-up")
    return Section(
        title="Attention, backward",
        method=(
            "trn2, bfloat16, LNC 1 unless stated, against nki-library's `attention_bwd`, "
            "unmodified. Ours takes (heads, length, dim). The peer takes only (heads, dim, length) "
            "and a tiled lse, and is not charged for turning them. It runs with and without "
            "`mixed_precision`, and the faster counts, though only with it does it sum in float32 "
            "as ours does. Shares of peak count five matmuls over the visible pairs. " + LIBRARY
        ),
        tables=[
            Table("Modelled times", (*columns, "Our share of peak", "Our limit"), rows),
            options,
            biases,
            gaps,
        ],
        plots=[Plot("attention-backward", "Share of peak in the backward pass, modelled", draw)],
        targets=[
            *(
                Target(f"Backward ({shape}) against attention_bwd", speedup, SPEEDUP, "{:.2f}x")
                for shape, speedup in zip(TARGETED, speedups, strict=False)
            ),
            Target(f"{shapes[0]}: share of peak", reports[0].peak_share, PEAK_SHARE, "{:.1%}"),
            *(
                Target(
                    f"{shape} against release 0.1.0",
                    us / by_shape[shape].latency_us,
                    1.5,
                    "{:.3f}x",
                )
                for shape, us in RELEASED_US.items()
            ),
            *option_targets,
            *bias_targets,
            gap_target,
        ],
    )


OPTION_SHAPE = Shape(4, 1, 2048, 128, True)
DROPOUT: dict[str, Any] = {"dropout": 0.1, "seed": 0}


def options_table() -> tuple[Table, list[Target]]:
    heads, length = OPTION_SHAPE.heads, OPTION_SHAPE.length
    bias = nk.Spec((1, heads, length, length), "bfloat16")
    options: dict[str, dict[str, Any]] = {
        "none": {},
        "window of 512": {"window": 512},
        "softcap": {"softcap": 50.0},
        "mask of keys": {"mask": nk.Spec((1, 1, 1, length), "bool")},
        "segment ids": {"segment_ids": nk.Spec((1, length), "int32")},
        "sinks": {"sinks": nk.Spec((heads,), "float32")},
        "dropout": DROPOUT,
        "bias, without dbias": {"bias": bias, "bias_grad": False},
    }
    reports = {name: ours(OPTION_SHAPE, **option).profile() for name, option in options.items()}
    with nk.worst_case():
        reports["bias, renormalized"] = ours(OPTION_SHAPE, bias=bias).profile()
    times = {name: report.latency_us for name, report in reports.items()}
    plain = times["none"]
    rows = [
        (name, f"{us:,.0f}", f"{us / plain:.2f}x", reports[name].limiting_engine)
        for name, us in times.items()
    ]
    ratio = (forward_us(**DROPOUT) + times["dropout"]) / (forward_us() + plain)
    what = "Dropout, forward and backward together, against plain"
    targets = [Target(what, ratio, 2, "{:.2f}x", at_most=True)]
    columns = (f"Option at {OPTION_SHAPE}", "µs", "Against none", "Limit")
    return Table("Modelled cost of options", columns, rows), targets


BIAS_SHAPES = (OPTION_SHAPE, Shape(8, 2, 2048, 128, True, lnc=2), Shape(12, 12, 1024, 64, True))
BIASES = {
    "bfloat16": ("bfloat16", False),
    "bfloat16, shared": ("bfloat16", True),
    "float32": ("float32", False),
    "float32, shared": ("float32", True),
}


def bias_table() -> tuple[Table, list[Target]]:
    rows, worst = [], dict.fromkeys(BIASES, 0.0)
    for shape in BIAS_SHAPES:
        plain, cells = ours(shape).profile().latency_us, []
        for name, (dtype, is_shared) in BIASES.items():
            bias = nk.Spec((1, 1 if is_shared else shape.heads, shape.length, shape.length), dtype)
            ratio = ours(shape, bias=bias).profile().latency_us / plain
            worst[name] = max(worst[name], ratio)
            cells.append(f"{ratio:.2f}x ({floor_us(shape, bias) / plain:.2f}x)")
        rows.append((shape, *cells))
    targets = [
        Target(f"A bias ({name}) against plain, at worst", ratio, 2, "{:.2f}x", at_most=True)
        for name, ratio in worst.items()
    ]
    caption = (
        "Modelled cost of a bias with its gradient, for each head or shared by them, against none. "
        "In brackets, the floor that its bytes and two launches set"
    )
    return Table(caption, ("Shape", *BIASES), rows), targets


def floor_us(shape: Shape, bias: nk.Spec) -> float:
    """To read the causal half of the bias, and move all of dbias and of the other eight arrays."""
    q, k = operands(shape)
    nbytes = 1.5 * bias.nbytes + 4 * (q.nbytes + k.nbytes)
    return (2 * launch_ns(shape.lnc) + dma_ns(TRN2, shape.lnc, nbytes / shape.lnc)) / 1000


def forward_us(**options: Any) -> float:
    q, k = operands(OPTION_SHAPE)
    call = partial(nk.attention, q, k, k, causal=OPTION_SHAPE.causal, return_lse=True, **options)
    return Job(call, OPTION_SHAPE.lnc).profile().latency_us


def operands(shape: Shape) -> list[nk.Spec]:
    counts = shape.heads, shape.kv_heads
    return [nk.Spec((1, heads, shape.length, shape.dim), "bfloat16") for heads in counts]


def ours(shape: Shape, **options: Any) -> Job:
    q, k = operands(shape)
    lse = nk.Spec(q.shape[:3], "float32")
    call = partial(nk.attention_backward, q, k, k, q, lse, q, causal=shape.causal, **options)
    return Job(call, shape.lnc)


def theirs(shape: Shape, peers: Peers) -> Job:
    kernel = nk.load(f"{peers.path('nki-library', PEER)}:attention_bwd")
    q = nk.Spec((1, shape.heads, shape.dim, shape.length), "bfloat16")
    k = nk.Spec((1, shape.kv_heads, shape.dim, shape.length), "bfloat16")
    lse = nk.Spec((1, shape.heads, 128, shape.length // 128), "float32")
    call = partial(kernel, q, k, k, q, q, lse, use_causal_mask=shape.causal)
    return fastest(
        Job(partial(call, mixed_precision=mixed), shape.lnc, peer=True) for mixed in (True, False)
    )
