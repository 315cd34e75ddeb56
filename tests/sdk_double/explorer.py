"""The double of `neuron-explorer`. An option that it doesn't list is an error."""

import argparse
import json
from pathlib import Path

from nki_kernels.arrays import Spec
from tests.sdk_double import runtime
from tests.sdk_double.compiler import read_neff
from tests.sdk_double.host import Host


def explorer(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    for action in (_capture, _view):
        command = commands.add_parser(action.__name__[1:], allow_abbrev=False)
        command.add_argument("-n", "--neff", type=Path, required=True)
        command.add_argument("-s", "--session-file", type=Path, required=True)
        command.set_defaults(action=action)
    commands.choices["capture"].add_argument("--num-exec", type=int, default=1)
    commands.choices["capture"].add_argument("--profile-nth-exec", type=int, default=1)
    commands.choices["capture"].add_argument("inputs", nargs="*")
    commands.choices["view"].add_argument("--output-format", choices=["summary-json"])
    options = parser.parse_args(arguments)
    options.action(options, read_neff(options.neff.read_bytes()))


def _capture(options, call):
    runtime.start().accept(call)
    sizes = {
        name: Path(file).stat().st_size
        for name, file in zip(options.inputs[::2], options.inputs[1::2], strict=True)
    }
    assert sizes == {k: v.nbytes for k, v in call.arguments.items() if isinstance(v, Spec)}
    nth, session = options.profile_nth_exec, options.session_file
    Host().log("capture", nth=nth, core=runtime.start().core(0))
    profile = session if nth == 1 else session.with_stem(f"{session.stem}_exec_{nth}")
    profile.write_text("a profile from the double")


def _view(options, call):
    assert options.session_file.read_text() == "a profile from the double"
    summary = {"total_time": runtime.DURATION_MS / 1e3, "mfu_estimated_percent": 0.5}
    print(Host()["summary"] or json.dumps({"n_0123": summary}, indent=2))
