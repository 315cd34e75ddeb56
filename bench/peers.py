"""The peers' checkouts. Their kernels run from there, unmodified.

`python -m bench.peers FOLDER` fetches them all, each at its pinned commit.
"""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

VARIABLE = "NKI_KERNELS_PEERS"
REPOSITORIES = {
    "aws-neuron-sdk": "aws-neuron/aws-neuron-sdk",
    "nki-library": "aws-neuron/nki-library",
    "nki-library-ba202cf": "aws-neuron/nki-library",
    "nki-autotune": "awslabs/nki-autotune",
    "enginesmith-llama8b-round011": "xuanfeiren/enginesmith-llama8b-round011",
    "trainium-frontier": "flappybird1084/trainium-frontier",
    "wan2-ti2v-5b": "yahavb/wan2-ti2v-5b",
}
LIBRARY_MAIN = "d2ad3a579498d1888aa8740af97fd325dd5f2740"
LIBRARY_2_29 = "ddbca35eaa3a3b5201b530c2015fdb24f7aba2c7"
"""nki-library's branch 2.29_release. On main, `mlp.py` is not valid Python."""
COMMITS = {
    "aws-neuron-sdk": ("81ce03ae261e12925e53437a0f690478e6366155",),
    "nki-library": (LIBRARY_MAIN, LIBRARY_2_29),
    "nki-library-ba202cf": ("ba202cfe61893d510c4e27939467669fbf6bcac9",),
    "nki-autotune": (
        "d57bcc3be3318f9cec05c7f48c162d3d2b1706e0",
        "160f94025ba6a26858ceacbf3c5fdc4b0e9a7afd",
        "1d9c2b9ff827992bf4f357962420e0bb6fe89f74",
        "b67238508807cfcbfd90bb706f1267371d147a76",
    ),
    "enginesmith-llama8b-round011": ("b7097f8eb963355f88788d0ed334f067fc66e56e",),
    "trainium-frontier": ("96fb199727d643d9b164c61b9cadc659c3ffcd50",),
    "wan2-ti2v-5b": ("de63a5d41032b60c81c4f77a8ddeb33da83f7d2a",),
}
"""The commits that are read in each repository. The first is the one checked out."""


class MissingPeer(FileNotFoundError):
    """A checkout, or a commit in it, is not there."""


@dataclass(frozen=True)
class Peers:
    """A folder that holds `REPOSITORIES` under those names, as clones or as plain folders."""

    folder: Path | None

    @classmethod
    def from_environment(cls) -> "Peers":
        return cls(Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None)

    def has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).is_dir()

    def path(self, name: str, file: str = "") -> Path:
        if self.folder is None or not self.has(name):
            raise MissingPeer(
                f"no checkout of {REPOSITORIES[name]}: run `python -m bench.peers FOLDER {name}`, "
                f"and name that folder in {VARIABLE}"
            )
        return self.folder / name / file

    @contextlib.contextmanager
    def library_importable(self) -> Iterator[None]:
        """Within the block, an entry point may import nki-library."""
        library = str(self.path("nki-library", "src/nkilib_src"))
        sys.path.insert(0, library)
        try:
            yield
        finally:
            sys.path.remove(library)

    def text_at(self, name: str, commit: str, file: str) -> str:
        """A file as it was in one commit."""
        if self._is_clone(name):
            return _git(self.path(name), "show", f"{commit}:{file}").decode("utf-8")
        path = self.tree_at(name, commit) / file
        if not path.is_file():
            raise MissingPeer(f"{name} lacks {file}")
        return path.read_text(encoding="utf-8")

    def tree_at(self, name: str, commit: str) -> Path:
        """A folder with one commit's files, which lasts as long as this process."""
        if self._is_clone(name):
            return _exported(self.path(name), commit)
        if not COMMITS[name][0].startswith(commit):
            raise MissingPeer(f"{self.path(name)} must be a git clone to give {commit[:7]}")
        return self.path(name)

    def scratch_file(self, name: str, text: str) -> Path:
        """A temporary module with this text, in a folder of its own."""
        path = new_folder() / f"{name}.py"
        path.write_text(text, encoding="utf-8")
        return path

    def _is_clone(self, name: str) -> bool:
        return self.path(name, ".git").exists()


def fetch(clone: Path, url: str, commits: tuple[str, ...]) -> None:
    """Bring these commits without their history. A new clone gets the first checked out."""
    clone.mkdir(parents=True, exist_ok=True)
    if not (clone / ".git").exists():
        _git(clone, "init", "--quiet")
    if missing := [commit for commit in commits if not _has_commit(clone, commit)]:
        shallow = [] if _has_commit(clone, "HEAD") else ["--depth=1"]
        _git(clone, "fetch", "--quiet", *shallow, url, *(f"{c}:refs/pinned/{c}" for c in missing))
    if not _has_commit(clone, "HEAD"):
        _git(clone, "checkout", "--quiet", "--detach", commits[0])


def _has_commit(clone: Path, commit: str) -> bool:
    try:
        _git(clone, "cat-file", "-e", f"{commit}^{{commit}}")
    except MissingPeer:
        return False
    return True


def _git(clone: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", str(clone), *arguments], capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise MissingPeer(
            f"git {arguments[0]} failed in {clone}: {cause}\n"
            "`python -m bench.peers FOLDER` fetches the commits that are needed"
        )
    return done.stdout


@cache
def _exported(clone: Path, commit: str) -> Path:
    folder = new_folder()
    with tarfile.open(fileobj=io.BytesIO(_git(clone, "archive", commit))) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(file.read())
    return folder


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="nki-kernels-peers-")


def main(arguments: list[str]) -> None:
    if not arguments or not set(arguments[1:]) <= set(REPOSITORIES):
        sys.exit(f"usage: python -m bench.peers FOLDER [{' | '.join(REPOSITORIES)}]...")
    for name in arguments[1:] or REPOSITORIES:
        print(f"Fetching {REPOSITORIES[name]}", file=sys.stderr)
        try:
            fetch(
                Path(arguments[0], name), f"https://github.com/{REPOSITORIES[name]}", COMMITS[name]
            )
        except OSError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
