"""The SDK's programs: the double of `neuron-ls`, and the entry point of them all."""

import json
import sys

from tests.sdk_double.host import Host, NrtError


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
        if program == "neuron-ls":
            ls(sys.argv[1:])
        else:
            # It needs numpy and the simulator, which take seconds to import.
            from tests.sdk_double.explorer import explorer

            explorer(sys.argv[1:])
    except NrtError as error:
        sys.exit(f"ERROR {error}")
