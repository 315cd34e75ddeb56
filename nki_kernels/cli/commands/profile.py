"""`nki-kernels profile`: the modelled report and timeline of any kernel, from shapes."""

import ast
import contextlib
import json
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import nki_kernels as nk
from nki_kernels.cli import options
from nki_kernels.cli.application import EXPLAINED
from nki_kernels.cli.writing import check_writable
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.storage import replacing
from nki_kernels.runtime.timeline import Timeline, timeline

_OURS = os.path.dirname(nk.__file__) + os.sep
_LAUNCHER = os.path.join(_OURS, "sim", "launch.py")
_ARRAY = re.compile(r"(?P<shape>[0-9]+(?:[xX][0-9]+)*)(?::(?P<dtype>\w+))?")


def command(
    kernel: Annotated[
        str, typer.Argument(help="FILE:FUNCTION, package.module:function, or an op such as matmul.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Its arguments, in order or as name=value. An array is 128x512, 128x512:fp32 or "
            "512:int32. One whose values count is a .npy file, or for int32 a list such as [[3]]. "
            "Anything else is a Python literal. plan.field=value fills a record."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of the arrays that name none.")] = "bfloat16",
    timeline_path: Annotated[
        Path | None, typer.Option("--timeline", help="Write a JSON file that Perfetto opens.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Draw the engines over time and the roofline (.png, .svg).")
    ] = None,
    target: options.Target = None,
    lnc: options.Lnc = None,
    as_json: options.Json = False,
) -> None:
    """Model a kernel's time from shapes alone: the limiting engine and the costliest lines."""
    args, kwargs = _parse_arguments(arguments or [], options.parse_dtype(dtype))
    for path in filter(None, (timeline_path, picture)):
        check_writable(path)
    with _faults_in_one_line(), nk.using(target=target, lnc=lnc):
        fn: Callable[..., Any] = OPS[kernel].function if kernel in OPS else nk.load(kernel)
        if timeline_path or picture:
            report = _save(timeline(fn, *args, **kwargs), timeline_path, picture)
        else:
            report = nk.profile(fn, *args, **kwargs)
    if as_json:
        print(options.to_json(report.to_dict()))
    else:
        print(f"{report}\n\nCostliest lines (modelled):\n{report.costliest_lines()}")


@contextlib.contextmanager
def _faults_in_one_line() -> Iterator[None]:
    """Python's own errors in a user's kernel, such as a failed assertion, with their place."""
    try:
        yield
    except SyntaxError as error:
        raise ValueError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith((_OURS, "<"))]
        in_kernel = frames[-1] in theirs and any(frame.filename == _LAUNCHER for frame in frames)
        if not theirs or (isinstance(error, EXPLAINED) and not in_kernel):
            raise
        place = f"{theirs[-1].filename}:{theirs[-1].lineno}"
        cause = str(error) or theirs[-1].line
        raise ValueError(f"{place}: {type(error).__name__}: {cause}") from error


def _save(result: Timeline, timeline_path: Path | None, picture: Path | None) -> nk.Report:
    if picture:
        with replacing(picture) as draft:
            result.draw().savefig(draft, format=picture.suffix[1:] or "png", dpi=130)
    if timeline_path:
        with replacing(timeline_path) as draft:
            draft.write_text(json.dumps(result.to_perfetto()), encoding="utf-8")
    return result.report


def _parse_arguments(texts: list[str], dtype: str) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for text in texts:
        name, named, value = text.partition("=")
        record, dotted, field = name.partition(".")
        if not named:
            args.append(_parse_value(text, dtype))
        elif dotted and isinstance(kwargs.setdefault(record, {}), dict):
            kwargs[record][field] = _parse_value(value, dtype)
        elif record in kwargs:
            raise ValueError(f"{record} is given twice")
        else:
            kwargs[name] = _parse_value(value, dtype)
    return args, kwargs


def _parse_value(text: str, dtype: str) -> Any:
    if (array := _ARRAY.fullmatch(text)) and not text.isdigit():
        named = options.parse_dtype(array["dtype"]) if array["dtype"] else dtype
        return nk.Spec(options.parse_shape(array["shape"]), named)
    if re.match(r"[0-9]+[xX]", text):
        raise ValueError(f"{text!r} is no shape: write 128x512, or 128x512:fp32")
    if text.endswith(".npy") or text.startswith("["):
        return _with_values(text)
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _with_values(text: str) -> np.ndarray:
    try:
        if text.endswith(".npy"):
            return np.lib.format.open_memmap(text, "r")
        array = np.array(ast.literal_eval(text))
        if array.dtype.kind == "i" and (array == array.astype(np.int32)).all():
            return array.astype(np.int32)
    except (ValueError, SyntaxError):
        pass
    raise ValueError(f"{text!r} is no array: give a .npy file, or a list of int32 such as [[3, 4]]")
