"""nki-library's `mlp`: the times in the tables of its tests, and the arguments that they pass."""

import ast
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import nki_kernels as nk

from .peers import LIBRARY_2_29, Peers
from .points import Point

KERNEL = "src/nkilib_src/nkilib/core/mlp/mlp.py"
_SIZES = "lnc batch seqlen hidden intermediate"
_BIASES = "gate_bias up_bias down_bias norm_bias"
_COLUMNS = {
    "tkg": f"{_SIZES} _ _ quantization picoseconds norm add store_add activation skip_gate "
    f"{_BIASES} tile_up tile_down down_layout",
    "cte": f"{_SIZES} picoseconds _ norm quantization add store_add skip_gate activation {_BIASES}",
}
"""Of the tables for decode and for prefill."""


@dataclass(frozen=True)
class Case:
    batch: int
    seqlen: int
    hidden: int
    intermediate: int
    norm: str
    quantization: str
    skip_gate: bool
    activation: str = "SiLU"
    add: bool = False
    store_add: bool = False
    gate_bias: bool = False
    up_bias: bool = False
    down_bias: bool = False
    norm_bias: bool = False
    tile_up: bool = True
    tile_down: bool = True
    down_layout: bool = False

    @property
    def work(self) -> int:
        return self.batch * self.seqlen * self.hidden * self.intermediate


def tabulated(peers: Peers) -> list[Point]:
    """One point for each distinct case. A time that several cases share was measured on one of
    them at most, so only the first keeps it."""
    times: dict[tuple[int, Case], list[float]] = defaultdict(list)
    seen: set[float] = set()
    for row in _rows(peers):
        lnc, picoseconds = row.pop("lnc"), row.pop("picoseconds")
        if picoseconds and picoseconds not in seen:
            seen.add(picoseconds)
            times[lnc, Case(**row)].append(picoseconds / 1e6)
    return [
        Point(
            f"mlp_{number}_{case.batch}x{case.seqlen}x{case.hidden}x{case.intermediate}",
            "table", "aws-neuron/nki-library", LIBRARY_2_29, KERNEL, "mlp", asdict(case),
            "bfloat16", "trn2", lnc, statistics.median(each), "low",
        )
        for number, ((lnc, case), each) in enumerate(times.items())
    ]  # fmt: skip


def _rows(peers: Peers) -> Iterator[dict[str, Any]]:
    for table, columns in _COLUMNS.items():
        file, names = f"test/integration/nkilib/core/mlp/test_mlp_{table}.py", columns.split()
        for node in ast.walk(ast.parse(peers.text_at("nki-library", LIBRARY_2_29, file))):
            if isinstance(node, ast.List) and len(node.elts) == len(names):
                cells = zip(names, node.elts, strict=True)
                yield {name: _value(cell) for name, cell in cells if name != "_"}


def _value(cell: ast.expr) -> Any:
    if isinstance(cell, ast.Attribute):
        return cell.attr
    if isinstance(cell, ast.Call):  # It rounds a size up to a multiple.
        size, step = map(ast.literal_eval, cell.args)
        return -(-size // step) * step
    return ast.literal_eval(cell)


def arguments(case: Case, types: Any) -> dict[str, Any]:
    """For `mlp`, whose enums are attributes of `types`."""
    hidden, inner, tokens = case.hidden, case.intermediate, (case.batch, case.seqlen)
    weight = "bfloat16" if case.quantization == "NONE" else "float8_e4m3"
    x = nk.Spec((*tokens, hidden), "bfloat16")
    if case.quantization == "ROW" and case.batch * case.seqlen > 96:
        # Prefill takes its input quantized, with a float32 scale after each row.
        x = nk.Spec((*tokens, hidden + 4), weight)
    rows = {
        "normalization_weights_tensor": hidden * (case.norm in ("RMS_NORM", "LAYER_NORM")),
        "normalization_bias_tensor": hidden * case.norm_bias,
        "gate_proj_bias_tensor": inner * case.gate_bias,
        "up_proj_bias_tensor": inner * case.up_bias,
        "down_proj_bias_tensor": hidden * case.down_bias,
    }
    return {
        "hidden_tensor": x,
        "gate_proj_weights_tensor": nk.Spec((hidden, inner), weight),
        "up_proj_weights_tensor": nk.Spec((hidden, inner), weight),
        "down_proj_weights_tensor": nk.Spec((inner, hidden), weight),
        **{name: nk.Spec((1, size), "bfloat16") for name, size in rows.items() if size},
        **{name: nk.Spec((128, size), "float32") for name, size in _scales(case).items()},
        "fused_add_tensor": x if case.add else None,
        "store_fused_add_result": case.store_add,
        "activation_fn": types.ActFnType[case.activation],
        "normalization_type": types.NormType[case.norm],
        "quantization_type": types.QuantizationType[case.quantization],
        "output_dtype": "bfloat16",
        "skip_gate_proj": case.skip_gate,
        "use_tkg_gate_up_proj_column_tiling": case.tile_up,
        "use_tkg_down_proj_column_tiling": case.tile_down,
        "use_tkg_down_proj_optimized_layout": case.down_layout,
    }


def _scales(case: Case) -> dict[str, int]:
    inner = case.intermediate
    of_weights = {"gate_w_scale": inner, "up_w_scale": inner, "down_w_scale": case.hidden}
    if case.quantization == "STATIC":
        return dict.fromkeys((*of_weights, "gate_up_in_scale", "down_in_scale"), 1)
    return of_weights if case.quantization == "ROW" else {}
