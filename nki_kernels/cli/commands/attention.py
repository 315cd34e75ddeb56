"""`nki-kernels attention`"""

import dataclasses
import re
from typing import Annotated

import numpy as np
import typer

from nki_kernels.arrays import Spec
from nki_kernels.cli import options
from nki_kernels.cli.jobs import Job, Limits, run_job
from nki_kernels.cli.operands import RANDOM, Operands, padded_shape
from nki_kernels.cli.reading import Tensor
from nki_kernels.ops.attention.forward_plan import AttentionPlan
from nki_kernels.runtime.settings import using

_FILE = "FILE or FILE:NAME, "
_BROADCASTS = "A file that broadcasts to (batch, heads, queries, keys), or 'random'."


def command(
    q: Annotated[str | None, typer.Argument(help=_FILE + "(batch, heads, queries, dim).")] = None,
    k: Annotated[str | None, typer.Argument(help=_FILE + "(batch, key heads, keys, dim).")] = None,
    v: Annotated[str | None, typer.Argument(help=_FILE + "like K, with any last size.")] = None,
    output: options.Output = None,
    shape: Annotated[
        str | None, typer.Option(help="BATCHxHEADSxLENGTHxDIM: use random data of this size.")
    ] = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, help="With --shape: key heads.")] = None,
    keys: Annotated[int | None, typer.Option(min=0, help="With --shape: the keys' length.")] = None,
    v_dim: Annotated[int | None, typer.Option(min=1, help="With --shape: V's last size.")] = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    causal: Annotated[bool, typer.Option("--causal", help="Hide the keys after a query.")] = False,
    window: Annotated[
        str | None, typer.Option(help="W: a query's key and the W - 1 before it. Or LEFT,RIGHT.")
    ] = None,
    scale: Annotated[float | None, typer.Option(help="Default: dim ** -0.5.")] = None,
    softcap: Annotated[float | None, typer.Option(help="C: scores become C tanh(s / C).")] = None,
    bias: Annotated[str | None, typer.Option(help=f"Added to scores. {_BROADCASTS}")] = None,
    mask: Annotated[str | None, typer.Option(help=f"True keeps. {_BROADCASTS}")] = None,
    segment_ids: Annotated[
        str | None, typer.Option(help="A file of integers (batch, length), or 'random'.")
    ] = None,
    sinks: Annotated[str | None, typer.Option(help="A file (heads,), or 'random'.")] = None,
    transpose_v: Annotated[
        bool, typer.Option("--transpose-v", help="V is stored (batch, key heads, dim, keys).")
    ] = False,
    lse: Annotated[
        bool, typer.Option("--lse", "--return-lse", help="Also give each row's log-sum-exp.")
    ] = False,
    plan: options.Pins = None,
    mesh: options.Devices = None,
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    no_limits: options.NoLimits = False,
    as_json: options.Json = False,
) -> None:
    """Compute softmax(Q @ K.T) @ V with flash attention, and check it against numpy."""
    operands = Operands(dtype, seed)
    inputs = operands.main(
        {"q": q, "k": k, "v": v}, stored_shapes(shape, kv_heads, keys, v_dim, transpose_v)
    )
    inputs |= _extras(operands, inputs, bias=bias, mask=mask, segment_ids=segment_ids, sinks=sinks)
    settings = options.chosen(
        scale=scale,
        causal=causal,
        window=None if window is None else parse_window(window),
        softcap=softcap,
        transpose_v=transpose_v,
        return_lse=lse,
        plan=options.parse_plan(AttentionPlan, plan),
        mesh=options.parse_mesh(mesh),
    )
    with using(mode, target, lnc):
        run_job(Job("attention", inputs, settings), output, Limits.unless(no_limits), as_json)


def stored_shapes(
    text: str | None, kv_heads: int | None, keys: int | None, v_dim: int | None, transpose_v: bool
) -> list[tuple[int, ...]] | None:
    """The shapes of Q, K and V for `--shape` and the options that go with it."""
    if text is None:
        if (kv_heads, keys, v_dim) != (None, None, None):
            raise ValueError("--kv-heads, --keys and --v-dim go with --shape: files have a shape")
        return None
    batch, heads, queries, dim = options.parse_shape(text, "BATCHxHEADSxLENGTHxDIM")
    leading = (batch, kv_heads or heads)
    keys, v_dim = queries if keys is None else keys, v_dim or dim
    values = (v_dim, keys) if transpose_v else (keys, v_dim)
    return [(batch, heads, queries, dim), (*leading, keys, dim), (*leading, *values)]


def _extras(operands: Operands, main: dict[str, Tensor], **texts: str | None) -> dict[str, Tensor]:
    batch, heads, queries, _ = padded_shape(main["q"], 4)[-4:]
    scores = (queries, padded_shape(main["k"], 4)[-2])
    random = {
        "bias": Spec(scores, "float32"),
        "mask": Spec(scores, "bool"),
        "segment_ids": Spec((batch, queries), "int32"),
        "sinks": Spec((heads,), "float32"),
    }
    extras: dict[str, Tensor] = {}
    for name, text in texts.items():
        extras |= operands.extra(name, text, random[name])
    if texts["segment_ids"] == RANDOM:
        ids = extras["segment_ids"]
        extras["segment_ids"] = dataclasses.replace(ids, load=lambda: np.sort(ids.load() % 4))
    return extras


def parse_window(text: str) -> int | tuple[int | None, ...]:
    """The value of `--window`: "256", "100,20" or "100,none"."""
    sides = [side.strip().lower() for side in text.split(",")]
    if len(sides) == 1 and re.fullmatch(r"-?[0-9]+", sides[0]):
        return int(sides[0])
    if len(sides) == 2 and all(re.fullmatch(r"-?[0-9]+|none|", side) for side in sides):
        return tuple(None if side in ("", "none") else int(side) for side in sides)
    raise ValueError(f"--window {text!r} must be a width, or LEFT,RIGHT with 'none' for no limit")
