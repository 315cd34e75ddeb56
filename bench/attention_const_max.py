"""Attention forward, beside two kernels that take a constant for the maximum and have no guard."""

import re
import shutil
from functools import partial
from pathlib import Path

import nki_kernels as nk
from bench.attention import VIDEO, ours
from bench.harness import Job, Section, Table, Target
from bench.peers import Peers
from bench.points import listed
from bench.published import launch_of
from nki_kernels.runtime.kernel import Kernel

CONST_MAX_FILE = "src/nkilib_src/nkilib/experimental/attention/attention_const_max.py"
CONST_MAX_US = 3260
"""At `VIDEO`, from the note on `wan_cmax_7854` in measurements.json."""


def const_max_kernel(peers: Peers) -> Kernel:
    """`attention_const_max`, with its imports from the library turned to our stand-ins."""
    stand_ins = Path(__file__).with_name("const_max_imports.py")
    text = peers.path("nki-library-ba202cf", CONST_MAX_FILE).read_text(encoding="utf-8")
    text = text.replace("from .. import neurotile", f"import {stand_ins.stem}")
    text = re.sub(r"^from \.\S+", f"from {stand_ins.stem}", text, flags=re.MULTILINE)
    file = peers.scratch_file("attention_const_max", text)
    shutil.copy(stand_ins, file.parent)
    return nk.load(f"{file}:attention_const_max")


def run(peers: Peers) -> Section:
    (point,) = (point for point in listed() if point.id == "wan_cmax_7854")
    kernel, arguments = launch_of(point, peers)
    peer = Job(partial(kernel, **arguments), peer=True).profile().latency_us
    library = Job(partial(const_max_kernel(peers), **arguments), peer=True).profile().latency_us
    own = ours(VIDEO).profile().latency_us
    rows = [
        ("`nk.attention`", f"{own:,.0f}", "none"),
        ("`wan_cmax_7854`", f"{peer:,.0f}", f"{point.published_us:,.0f}"),
        ("nki-library's `attention_const_max`", f"{library:,.0f}", f"{CONST_MAX_US:,}"),
    ]
    return Section(
        title="Attention without a row maximum",
        method=(
            "The times on a chip are the author's of `wan_cmax_7854`. "
            "`attention_const_max` is that of nki-library at ba202cf, with stand-ins for its "
            "`neurotile` package; our figure is from a transcription of its file. "
            "Both peers get q and k already transposed."
        ),
        tables=[Table(f"At {VIDEO}", ("Kernel", "Modelled (us)", "Measured (us)"), rows)],
        targets=[
            Target("Speed-up over `wan_cmax_7854`", peer / own, 1, "{:.2f}x"),
            Target("Speed-up over `attention_const_max`", library / own, 1, "{:.2f}x"),
        ],
    )
