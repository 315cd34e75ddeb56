"""`python -m bench [NAME ...]` runs benchmarks; `--write` puts them in docs/performance.md."""

import argparse
import importlib
import sys
from pathlib import Path

from .page import markdown, publish
from .peers import VARIABLE, MissingPeer, Peers


def _benchmarks() -> list[str]:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [file.stem for file in files if "\ndef run(" in file.read_text(encoding="utf-8")]


def main() -> int:
    known = _benchmarks()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--peers", type=Path, help=f"folder of checkouts (default: ${VARIABLE})")
    parser.add_argument("--write", action="store_true", help="update the page and its plots")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark {min(unknown)!r}: choose from {', '.join(known)}")
    peers = Peers(options.peers) if options.peers else Peers.from_environment()
    status = 0
    for name in options.names or known:
        try:
            section = importlib.import_module(f"bench.{name}").run(peers)
        except MissingPeer as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
            status = 2
            continue
        print(markdown(section), flush=True)
        if options.write:
            publish(name, section)
        status = max(status, not all(target.met for target in section.targets))
    return status


if __name__ == "__main__":
    sys.exit(main())
