"""`softmax`, beside the roofline."""

import nki_kernels as nk
from bench.harness import Section, Table
from bench.peers import Peers

SHAPES = (
    (4096, 4096, "bfloat16"),
    (4096, 4096, "float32"),
    (8192, 1000, "bfloat16"),
    (16384, 128, "bfloat16"),
    (65536, 16, "bfloat16"),
    (1, 50257, "float32"),
    (8, 128256, "float32"),
    (256, 128256, "bfloat16"),
    (2, 2**23, "float32"),
)


def run(peers: Peers) -> Section:
    rows = []
    for count, width, dtype in SHAPES:
        with nk.using(target="trn2", lnc=2):
            report = nk.profile(nk.softmax, nk.Spec((count, width), dtype))
        rows.append(
            (
                f"{count} x {width}",
                dtype,
                f"{report.latency_us:.0f}",
                f"{report.least_hbm_bytes / report.latency_us / 1e3:.0f}",
                f"{report.roofline_share:.0%}",
                report.limiting_engine,
            )
        )
    columns = ("Rows x columns", "dtype", "Time (us)", "GB/s", "Of roofline", "Limit")
    return Section(
        "Softmax",
        "On trn2 at LNC 2. The roofline reads and writes each element once. The last shape's rows "
        "overflow the whole of SBUF, so they are read twice.",
        tables=[Table("Softmax over rows (modelled)", columns, rows)],
    )
