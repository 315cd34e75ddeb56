"""Runs benchmarks side by side, and publishes what they give."""

import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from .page import draw, markdown, publish
from .peers import MissingPeer, Peers


class _Outcome(NamedTuple):
    text: str
    met: bool
    seconds: float


def _run(name: str, peers: Peers, write: bool) -> _Outcome:
    start = time.process_time()
    section = importlib.import_module(f"bench.{name}").run(peers)
    if write:
        draw(section)
    met = all(target.met for target in section.targets)
    return _Outcome(markdown(section), met, time.process_time() - start)


def run_all(names: list[str], peers: Peers, write: bool, jobs: int) -> int:
    """The exit status: 1 if a target is missed, and 2 if a peer is missing."""
    status = 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        running = {name: pool.submit(_run, name, peers, write) for name in names}
        for name, future in running.items():
            try:
                outcome = future.result()
            except MissingPeer as error:
                print(f"{name} did not run: {error}", file=sys.stderr)
                status = 2
                continue
            print(outcome.text, flush=True)
            print(f"{name} took {outcome.seconds:.0f} CPU seconds", file=sys.stderr)
            if write:
                publish(name, outcome.text)
            status = max(status, not outcome.met)
    return status
