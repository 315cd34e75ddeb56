"""Options that several commands share, and the parsing of their values."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from nki_kernels import checks
from nki_kernels.arrays import DTYPES
from nki_kernels.sharding.mesh import Mesh

Target = Annotated[
    str | None,
    typer.Option("--target", help="trn1, trn2 or trn3. Default: this machine's chip, or trn2."),
]
Lnc = Annotated[
    int | None,
    typer.Option("--lnc", help="Cores per logical core, 1 or 2. Default: 2, and 1 on trn1."),
]
Mode = Annotated[
    str | None,
    typer.Option(
        "--mode",
        help="simulator, sdk-simulator or baremetal. Default: baremetal if there is a chip.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]

# For the commands that run one op.
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Write the result to a .npy, .npz or .safetensors file."),
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        help="The dtype of random data (default: bfloat16), or one to convert the files to.",
    ),
]
OutDtype = Annotated[str | None, typer.Option("--out-dtype", help="The result's dtype.")]
Activation = Annotated[
    str | None,
    typer.Option("--activation", help="relu, gelu, gelu_tanh, silu, sigmoid or tanh."),
]
Seed = Annotated[int, typer.Option("--seed", help="Of the random data.")]
Pins = Annotated[
    list[str] | None,
    typer.Option("--plan", metavar="NAME=VALUE,...", help="Pin these fields of the plan."),
]
Devices = Annotated[
    str | None,
    typer.Option(
        "--mesh",
        help="Shard over a number of devices, or over so many per dimension, as in batch=2.",
    ),
]
NoLimits = Annotated[
    bool, typer.Option("--no-limits", help="Lift the limits on memory and instruction count.")
]

# For the commands that go through the catalogue.
Quick = Annotated[bool, typer.Option("--quick", help="Only the small cases of each family.")]
Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="TEXT", help="Only the cases with this in their name."),
]

_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "tf32": "tfloat32",
    "fp8": "float8_e4m3",
}


def parse_shape(text: str, *forms: str) -> tuple[int, ...]:
    """The sizes in "512x256x128". With `forms`, such as "MxKxN", as many as one of them has."""
    parts = re.split(r"\s*[xX,*\u00d7]\s*", text.strip())
    counts = [form.count("x") + 1 for form in forms] or [len(parts)]
    if len(parts) not in counts or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        wanted = " or ".join(forms) or "such as 512x256"
        raise ValueError(f"shape {text!r} must be whole numbers joined by x: {wanted}")
    return tuple(int(part) for part in parts)


def parse_dtype(text: str) -> str:
    """NKI's name for the dtype that a user spells "bfloat16" or "bf16"."""
    name = _SHORT_DTYPES.get(text.strip().lower(), text.strip().lower())
    if name not in DTYPES:
        raise ValueError(f"dtype {text!r} is unknown: use one of {', '.join(DTYPES)}")
    return name


def parse_fields(pairs: list[str] | None, option: str) -> dict[str, Any]:
    """A dict from repeated or comma-separated "name=value"; numbers and booleans are converted."""
    fields: dict[str, Any] = {}
    for pair in (pair for text in pairs or () for pair in text.split(",")):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise ValueError(f"{option} {pair!r} must have the form name=value")
        try:
            fields[name] = json.loads(value.lower())
        except ValueError:
            fields[name] = value
    return fields


def parse_plan(kind: Any, pins: list[str] | None) -> Any:
    """A plan of this dataclass with the fields of `--plan` pinned; None if there are none."""
    return checks.plan(parse_fields(pins, "--plan"), kind) if pins else None


def parse_mesh(text: str | None) -> Mesh | int | None:
    """The value of `--mesh`: "8", "m=4,n=2", or "4x2" for the same."""
    if text is None:
        return None
    if grid := re.fullmatch(r"\s*([0-9]+)\s*[xX]\s*([0-9]+)\s*", text):
        return Mesh(m=int(grid[1]), n=int(grid[2]))
    return int(text) if text.strip().isdecimal() else Mesh(**parse_fields([text], "--mesh"))


def chosen(**options: Any) -> dict[str, Any]:
    """The options that the user has set: those that are neither None nor a flag left off."""
    return {name: v for name, v in options.items() if v is not None and v is not False}


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are: brackets in a file name are not markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def to_json(value: Any) -> str:
    """Strict JSON: numpy's scalars become Python's, and NaN and infinity become null."""
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
