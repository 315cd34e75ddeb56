"""The doubles of `neuron-explorer` and `neuron-ls`. An option that they don't list is an error."""

import argparse
import json
import sys
from pathlib import Path

from nki_kernels.arrays import Spec
from tests.sdk_double import runtime
from tests.sdk_double.compiler import read_neff
from tests.sdk_double.host import Host, NrtError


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


def ls(arguments):
    assert arguments in (["--json-output"], ["-j"])
    host = Host()
    each = host.cores // host["chips"]
    devices = []
    for number in range(host["chips"]):
        cores = list(range(number * each, (number + 1) * each))
        holder = {"pid": 4242, "command": "python train.py", "neuron_runtime_version": "2.0.0"}
        processes = [] if all(map(_is_free, cores)) else [holder]
        devices.append({"neuron_device": number, "nc_count": each, "neuroncore_ids": cores})
        devices[-1] |= {"logical_neuroncore_config": host.lnc, "neuron_processes": processes}
    print(json.dumps(devices))


def _is_free(core):
    try:
        Host().claim(core).close()
    except NrtError:
        return False
    return True


def main(program):
    try:
        (ls if program == "neuron-ls" else explorer)(sys.argv[1:])
    except NrtError as error:
        sys.exit(f"ERROR {error}")
