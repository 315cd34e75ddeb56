"""Check many drawn cases of every op: `python -m tests.checks.long_run --cases 100000`.

Cases are drawn in numbered batches, each from the seed and its number. A finished batch is one line
of the journal, so a run that is stopped resumes, and several processes can share one run.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

from filelock import FileLock
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.database import InMemoryExampleDatabase
from threadpoolctl import threadpool_limits

from nki_kernels.errors import KernelWarning
from tests.checks.cases import RefusedError
from tests.checks.strategies import STRATEGIES

BATCH = 100
SOURCE_BYTES = 4096
SHRINK_SECONDS = 10
STATUSES = ("passed", "refused", "failed")


def outcome_of(case):
    """A status, and with it the share of the tolerance that was used, or else the error."""
    try:
        return "passed", case.run()
    except RefusedError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"


def visitor(strategy, visit, database=None):
    """A Hypothesis test that replays what `database` holds, and draws nothing by itself."""

    @settings(
        phases=[Phase.reuse, Phase.shrink],
        database=database,
        derandomize=False,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def visit_each(case):
        visit(case)

    return visit_each


def independent_cases(strategy, seed):
    """Endless cases, each with the bytes that it was drawn from.

    Left to itself, Hypothesis makes four cases in five by changing the one before a little.
    """
    drawn, rng = [], random.Random(seed)
    draw_from = visitor(strategy, drawn.append).hypothesis.fuzz_one_input
    while True:
        draw_from(source := rng.randbytes(SOURCE_BYTES))
        if drawn:
            yield drawn.pop(), source


def run_batch(strategy, seed, count):
    """The counts of so many cases, and each failure. The first is shrunk."""
    counts, failures, used = Counter(), {}, 0
    for case, source in itertools.islice(independent_cases(strategy, seed), count):
        status, detail = outcome_of(case)
        counts[status] += 1
        if status == "passed":
            used = max(used, detail)
        elif status == "failed":
            failures = (failures or shrunk(strategy, source)) | {repr(case): detail}
    return {"counts": counts, "tolerance_used": used, "failures": failures}


def shrunk(strategy, source):
    """The simplest failure that Hypothesis finds in a limited time, from the bytes of one."""
    failures, deadline = {}, time.process_time() + SHRINK_SECONDS

    def fail_if_wrong(case):
        if repr(case) not in failures and time.process_time() < deadline:
            status, why = outcome_of(case)
            if status == "failed":
                failures[repr(case)] = why
        if repr(case) in failures:
            # Hypothesis replays the simplest one last.
            failures[repr(case)] = failures.pop(repr(case))
            raise AssertionError

    test = visitor(strategy, fail_if_wrong, InMemoryExampleDatabase())
    with contextlib.suppress(AssertionError):
        test.hypothesis.fuzz_one_input(source)
    if not failures:
        return {}
    with contextlib.suppress(AssertionError):
        test()
    return dict([failures.popitem()])


def read_journal(path):
    """The finished batches. A line that an interruption has cut short is not one."""
    entries = []
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            entries.append(json.loads(line))
    return entries


def batches_of(options):
    """What identifies each batch of a run. The ops take turns."""
    ops = options.only or list(STRATEGIES)
    for index, start in enumerate(range(0, options.cases, options.batch)):
        number, turn = divmod(index, len(ops))
        size = min(options.batch, options.cases - start)
        yield [ops[turn], options.seed, number, size, options.effort]


def summary(entries):
    lines = [f"{'':<20}" + "".join(f"{title:>10}" for title in (*STATUSES, "of bound", "CPU ms"))]
    for op in [*STRATEGIES, "all"]:
        if own := [entry for entry in entries if op in (entry["batch"][0], "all")]:
            counts = sum((Counter(entry["counts"]) for entry in own), Counter())
            used = max(entry["tolerance_used"] for entry in own)
            each = 1000 * sum(entry["seconds"] for entry in own) / counts.total()
            numbers = "".join(f"{counts[status]:>10,}" for status in STATUSES)
            lines.append(f"{op:<20}{numbers}{used:>10.0%}{each:>10.0f}")
    return "\n".join(lines)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=len(STRATEGIES) * BATCH, help="of all ops")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=STRATEGIES, metavar="OP")
    parser.add_argument("--effort", type=int, default=1, help="how many times larger cases get")
    parser.add_argument("--batch", type=int, default=BATCH, help="cases in a line of the journal")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no batch later")
    parser.add_argument("--journal", type=Path, help="where to resume from, and add to")
    options = parser.parse_args(arguments)
    if min(options.cases, options.effort, options.batch) < 1:
        parser.error("--cases, --effort and --batch must be at least 1")
    if not 0 <= options.shard[0] < options.shard[1]:
        parser.error("--shard takes an index from 0, and then a larger count")
    return options


def run(options, journal):
    """Run this shard's batches that the journal lacks, and give all that it then has of the run."""
    deadline, (shard, shards) = time.monotonic() + 60 * options.minutes, options.shard
    batches, done = list(batches_of(options)), [entry["batch"] for entry in read_journal(journal)]
    for batch in batches[shard::shards]:
        started, (op, run_seed, number, size, effort) = time.process_time(), batch
        if batch in done or time.monotonic() >= deadline:
            continue
        entry = run_batch(STRATEGIES[op](effort), f"{op} {run_seed} {number}", size)
        entry |= {"batch": batch, "seconds": round(time.process_time() - started, 2)}
        with FileLock(f"{journal}.lock"), journal.open("a", encoding="utf-8") as lines:
            lines.write("\n" + json.dumps(entry))
        print(f"{op} batch {number}: {dict(entry['counts'])}", flush=True)
    entries = {str(entry["batch"]): entry for entry in read_journal(journal)}
    return [entries[str(batch)] for batch in batches if str(batch) in entries]


def main(arguments=None):
    options = parse(arguments)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        with mock.patch.dict(os.environ, NKI_KERNELS_CACHE=folder):
            entries = run(options, options.journal or Path(folder, "journal"))
    failures = [next(iter(entry["failures"].items())) for entry in entries if entry["failures"]]
    for case, why in dict(failures).items():
        print(f"\n{case}\n  {why}")
    print(f"\n{summary(entries)}")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
