"""The pretended host. Its state is a folder, so that child processes see the same one."""

import fcntl
import json
import os
from pathlib import Path

from nki_kernels.chips import chip_named

VARIABLE = "SDK_DOUBLE_HOST"
DEFAULTS = {
    "chip": "trn2",
    "chips": 1,
    "version": "0.7.0",
    "runtime": "nki.runtime:Spike",
    "compile_error": None,
    "compiler_killed": False,
    "durations_ms": None,
    "summary": None,
    "wrong_results": False,
}


class NrtError(RuntimeError):
    pass


class Host:
    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[VARIABLE])

    def __getitem__(self, name):
        return self._settings()[name]

    def set(self, **changes):
        assert changes.keys() <= DEFAULTS.keys()
        (self.folder / "settings.json").write_text(json.dumps(self._settings() | changes))

    def _settings(self):
        path = self.folder / "settings.json"
        return json.loads(path.read_text()) if path.exists() else DEFAULTS

    def log(self, event, **details):
        with (self.folder / "events.jsonl").open("a") as file:
            file.write(json.dumps({"event": event, **details}) + "\n")

    def events(self, event):
        path = self.folder / "events.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    @property
    def chip(self):
        return chip_named(self["chip"])

    @property
    def lnc(self):
        return int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", self.chip.max_lnc))

    @property
    def cores(self):
        return self["chips"] * self.chip.cores_per_chip // self.lnc

    def visible_cores(self):
        text = os.environ.get("NEURON_RT_VISIBLE_CORES")
        if text is None:
            return list(range(self.cores))
        spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
        return [core for span in spans for core in range(span[0], span[-1] + 1)]

    def claim(self, core):
        """Hold a core until the returned file is closed. As on a chip, nobody else gets it."""
        refusal = NrtError(
            f"NRT Error NRT_FAILURE(1): NeuronCore(s) not available - Requested:nc{core}-nc{core}"
        )
        if core >= self.cores:
            raise refusal
        file = (self.folder / f"core{core}").open("w")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise refusal from None
        return file
