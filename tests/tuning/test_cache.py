"""The tuning cache: what it is keyed by, and that nothing wrong with it reaches the result."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from filelock import FileLock

import nki_kernels as nk
from nki_kernels.tuning import cache, keys
from nki_kernels.tuning.lookup import Choice, tuned

pytestmark = pytest.mark.filterwarnings("error")
KEY = cache.Key("op", '{"size": 1}', "trn2", 2)


@dataclass(frozen=True)
class Plan:
    block: int


@dataclass(frozen=True)
class Problem:
    size: int
    option_added_later: bool = False


@pytest.fixture(autouse=True)
def _on_trn2(cache_folder):
    with nk.using(target="trn2", lnc=2):
        yield


def keep(block, source="modelled", version=None, **options):
    version = version or keys.op_version(())
    return cache.store(cache.Entry(KEY, version, source, {"block": block}, 1.0), **options)


def chosen(size=1, op="op"):
    plans = [Plan(1), Plan(2), Plan(3)]
    return tuned(Choice(op, (Problem(size),), plans[0], (), lambda: plans)).block


def test_without_a_cache_the_planner_chooses_and_nothing_is_written(cache_folder):
    assert chosen() == 1
    assert not cache_folder.exists()


def test_an_entry_serves_its_own_problem_chip_and_lnc_alone():
    assert keep(2)
    assert (chosen(), chosen(size=2), chosen(op="other")) == (2, 1, 1)
    for elsewhere in ({"target": "trn3"}, {"lnc": 1}):
        with nk.using(**elsewhere):
            assert chosen() == 1


def test_a_new_result_replaces_the_old_one():
    keep(2)
    assert chosen() == 2
    keep(3)
    assert chosen() == 3
    assert len(json.loads(cache.cache_file().read_text())["entries"]) == 1


def test_a_measured_winner_beats_a_later_modelled_one():
    keep(2, "measured")
    keep(3, "modelled")
    assert chosen() == 2


def test_another_version_of_the_kernels_is_stale_until_tuned_again():
    keep(2, version="older")
    with pytest.warns(nk.TuningWarning, match="another version"):
        assert chosen() == 1
    keep(3)
    assert chosen() == 3


@pytest.mark.parametrize("block", [4, "2", None, [2], 2.0])
def test_a_plan_that_is_not_legal_is_never_used(block):
    keep(block)
    with pytest.warns(nk.TuningWarning, match="not a legal plan"):
        assert chosen() == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0\x80junk",
        lambda text: "[]",
        lambda text: "null",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: '{"format": 1, "entries": 7}',
    ],
)
def test_damage_warns_once_and_tuning_again_mends_it(damage):
    keep(2)
    path = cache.cache_file()
    path.write_bytes(damaged := damage(path.read_text()).encode("latin-1"))
    with pytest.warns(nk.TuningWarning, match="The planner chooses"):
        assert chosen() == 1
    assert chosen() == 1
    with pytest.warns(nk.TuningWarning):
        assert keep(3)
    assert chosen() == 3
    assert path.with_suffix(".damaged-1.json").read_bytes() == damaged


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: 7,
        lambda entry: None,
        lambda entry: entry | {"key": "op"},
        lambda entry: entry | {"key": entry["key"] | {"chip": ["trn2"]}},
        lambda entry: entry | {"plan": [2]},
        lambda entry: {name: value for name, value in entry.items() if name != "source"},
    ],
)
def test_one_malformed_entry_loses_no_other(spoil):
    keep(2)
    path = cache.cache_file()
    document = json.loads(path.read_text())
    document["entries"].insert(0, spoil(document["entries"][0]))
    path.write_text(json.dumps(document))
    with pytest.warns(nk.TuningWarning, match="1 malformed entries, the first at index 0"):
        assert chosen() == 2
    assert keep(3, "measured")
    assert json.loads(path.read_text())["entries"][:2] == document["entries"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(encoding):
    keep(2)
    path = cache.cache_file()
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert chosen() == 2


def test_a_read_only_file_is_read_and_left_alone():
    keep(2)
    cache.cache_file().chmod(0o444)
    with pytest.warns(nk.TuningWarning, match="can't be written"):
        assert not keep(3)
    assert chosen() == 2


def test_a_file_in_the_place_of_the_folder(cache_folder):
    cache_folder.write_text("mine")
    with pytest.warns(nk.TuningWarning, match="can't be written"):
        assert not keep(2)
    assert (chosen(), cache_folder.read_text()) == (1, "mine")


def test_a_folder_in_the_place_of_the_file():
    cache.cache_file().mkdir(parents=True)
    with pytest.warns(nk.TuningWarning):
        assert (keep(2), chosen()) == (False, 1)


def test_a_lock_that_is_never_released():
    keep(2)
    with FileLock(cache.cache_file().with_suffix(".lock")):
        with pytest.warns(nk.TuningWarning, match="can't be written"):
            assert not keep(3, lock_seconds=0.05)
        assert chosen() == 2


def test_processes_that_write_at_once_lose_nothing():
    script = (
        "import sys\n"
        "from nki_kernels.tuning.cache import Entry, Key, store\n"
        "print(flush=True), input()\n"
        "for n in range(15):\n"
        "    assert store(Entry(Key(sys.argv[1], str(n), 'trn2', 2), 'v', 'modelled', {}, 1.0))\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, op], **pipes) for op in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=120)
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert len(json.loads(cache.cache_file().read_text())["entries"]) == 45
