"""A digest of the instructions that each case of `verify` issues, to prove that a refactor is one.

    python -m bench.traces --save before.json      # then change the code
    python -m bench.traces --against before.json   # exits with 1 if a trace differs

A digest covers each call of `nki.isa` in order, with its operands, options and immediates. Tiles
are numbered by first use, so source lines, names and the order of allocation don't count.
`--listing` prints the instructions themselves, for `diff`.
"""

import argparse
import contextlib
import enum
import functools
import hashlib
import inspect
import json
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nki_kernels as nk
from nki_kernels.cli.catalogue import select
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.sim.api import MODULES
from nki_kernels.sim.core import running
from nki_kernels.sim.indices import Register
from nki_kernels.sim.launch import launch
from nki_kernels.sim.tensor import NkiTensor
from nki_kernels.sim.trace import Trace

MACHINES = ("trn1/1", "trn2/1", "trn2/2", "trn3/1", "trn3/2")
_OBSERVING = threading.Lock()  # The devices of a mesh launch from several threads.

Observer = Callable[[str, dict[str, Any]], None]
"""Takes an instruction's name, and those of its arguments that differ from their defaults."""


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` each instruction that a simulated kernel issues within the block."""
    isa = vars(MODULES["nki.isa"])
    with _OBSERVING:
        instructions = {
            name: function
            for name, function in isa.items()
            if inspect.isfunction(function) and not name.startswith(("_", "get_"))
        }
        isa.update({name: _observed(name, f, observer) for name, f in instructions.items()})
        try:
            yield
        finally:
            isa.update(instructions)


def _observed(name: str, function: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    defaults = {key: each.default for key, each in inspect.signature(function).parameters.items()}

    @functools.wraps(function)
    def instruction(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        given = dict(zip(defaults, args, strict=False)) | kwargs
        observer(name, {k: v for k, v in given.items() if k != "name" and v != defaults.get(k)})
        return result

    return instruction


def traced(call: Launch) -> tuple[Any, Trace]:
    """Run a launch on shapes and lengths alone, without the timing model."""
    function = call.source.function(simulated=True)
    return launch(function, call.recorded().bound(function), call.chip, call.lnc, values=False)


def trace_shapes(call: Launch) -> Any:
    return traced(call)[0]


def on_machine(machine: str) -> contextlib.AbstractContextManager[Any]:
    target, lnc = machine.split("/")
    return nk.using("simulator", target, int(lnc))


def listing(function: Callable[..., Any], arguments: dict[str, Any]) -> list[str]:
    """A line for each launch that a call makes, and for each instruction of each core."""
    devices: dict[int, list[str]] = {}

    def list_launch(call: Launch) -> Any:
        cores: list[list[str]] = [[] for _ in range(call.lnc)]
        tiles: list[dict[Any, int]] = [{} for _ in range(call.lnc)]

        def note(name: str, given: dict[str, Any]) -> None:
            core = running().index
            operands = (f"{key}={_text(given[key], tiles[core])}" for key in sorted(given))
            cores[core].append(f"{name} {' '.join(operands)}")

        with observing(note):
            outputs = trace_shapes(call)
        lines = devices.setdefault(call.device, [])
        for index, instructions in enumerate(cores):
            lines += [f"launch on device {call.device}, core {index}", *instructions]
        return outputs

    with intercepting(list_launch):
        function(**arguments)
    return [line for device in sorted(devices) for line in devices[device]]


def _text(value: Any, tiles: dict[Any, int]) -> str:
    if isinstance(value, Register):
        return f"{type(value).__name__}{_text(value.tiles, tiles)}"
    if isinstance(value, NkiTensor):
        return _tensor_text(value, tiles)
    if isinstance(value, tuple | list):
        return f"({','.join(_text(item, tiles) for item in value)})"
    return value.name if isinstance(value, enum.Enum) else repr(value)


def _tensor_text(view: NkiTensor, tiles: dict[Any, int]) -> str:
    tile = view.storage.allocation
    number = tiles.setdefault(tile, len(tiles))
    # An axis of one element reaches the same memory as no axis.
    axes = [f"{n}*{step}" for n, step in zip(view.shape, view.strides, strict=True) if n > 1]
    text = f"{view.buffer.name}{number}<{tile.partitions}x{tile.nbytes}>:{view.dtype}"
    text += f"[{view.offset}+{','.join(axes)}]"
    if tile.address:
        text += f"@{tile.address}"
    if view.indirection:
        text += f"+{view.indirection.stride}*{_text(view.indirection.offsets, tiles)}"
    return text


def _digest(lines: list[str]) -> str:
    return f"{hashlib.sha256('|'.join(lines).encode()).hexdigest()[:16]} ({len(lines)} lines)"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.traces", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="TEXT", help="cases whose name contains it")
    parser.add_argument("--quick", action="store_true", help="only the cases of verify --quick")
    parser.add_argument("--on", nargs="+", choices=MACHINES, default=MACHINES, help="chip/LNC")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add the digests to this file")
    parser.add_argument("--against", type=Path, metavar="FILE", help="print only what differs")
    parser.add_argument("--listing", action="store_true", help="print every instruction")
    return parser.parse_args()


def main() -> int:
    options = _options()
    saved = json.loads(options.against.read_text(encoding="utf-8")) if options.against else {}
    digests = {}
    for case in select(options.quick, options.only):
        for machine in options.on:
            with on_machine(machine):
                lines = listing(case.function, case.arguments)
            key = f"{case.name} on {machine}"
            digests[key] = _digest(lines)
            if options.listing:
                print(key, *lines, sep="\n")
            elif digests[key] != saved.get(key):
                was = f", was {saved.get(key, 'not saved')}" if options.against else ""
                print(f"{key}: {digests[key]}{was}", flush=True)
    if options.save:
        kept = json.loads(options.save.read_text(encoding="utf-8")) if options.save.exists() else {}
        options.save.write_text(json.dumps(kept | digests, indent=1), encoding="utf-8")
    if not options.against:
        return 0
    differing = sum(digest != saved.get(key) for key, digest in digests.items())
    print(f"{differing} of {len(digests)} traces differ")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
