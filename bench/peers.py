"""The peers' checkouts. Their kernels run from there, unmodified."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

VARIABLE = "NKI_KERNELS_PEERS"
REPOSITORIES = {
    "aws-neuron-sdk": "aws-neuron/aws-neuron-sdk",
    "nki-library": "aws-neuron/nki-library",
    "nki-autotune": "awslabs/nki-autotune",
}


class MissingPeer(FileNotFoundError):
    """A checkout, or a commit in it, is not there."""


@dataclass(frozen=True)
class Peers:
    """A folder that holds clones of `REPOSITORIES`, under those names."""

    folder: Path | None

    @classmethod
    def from_environment(cls) -> "Peers":
        return cls(Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None)

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_dir()

    def path(self, name: str, file: str = "") -> Path:
        if self.folder is None or not self.has(name):
            raise MissingPeer(
                f"no checkout of {REPOSITORIES[name]}: clone it into a folder, as {name}, "
                f"and name that folder in {VARIABLE}"
            )
        return self.folder / name / file

    def text_at(self, name: str, commit: str, file: str) -> str:
        """A file as it was in one commit."""
        command = ["git", "-C", str(self.path(name)), "show", f"{commit}:{file}"]
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        if shown.returncode:
            raise MissingPeer(f"{name} lacks {file} at {commit[:7]}: {shown.stderr.strip()}")
        return shown.stdout

    def scratch_file(self, name: str, text: str) -> Path:
        """A temporary module with this text, in a folder of its own."""
        path = Path(tempfile.mkdtemp(dir=self._scratch.name), f"{name}.py")
        path.write_text(text, encoding="utf-8")
        return path

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory(prefix="nki-kernels-peers-")
