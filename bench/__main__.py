"""`python -m bench [NAME ...]` runs benchmarks; `--write` keeps them in bench/results."""

import argparse
import sys
from pathlib import Path

from .peers import VARIABLE, Peers
from .runner import run_all


def _benchmarks() -> list[str]:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [file.stem for file in files if "\ndef run(" in file.read_text(encoding="utf-8")]


def main() -> int:
    known = _benchmarks()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--peers", type=Path, help=f"folder of checkouts (default: ${VARIABLE})")
    parser.add_argument("--write", action="store_true", help="update the results and the manual")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once (default: 1)")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark {min(unknown)!r}: choose from {', '.join(known)}")
    peers = Peers(options.peers) if options.peers else Peers.from_environment()
    return run_all(options.names or known, peers, options.write, options.jobs)


if __name__ == "__main__":
    sys.exit(main())
