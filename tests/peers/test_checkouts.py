"""Fetching the peers at their pinned commits, from a repository made here."""

import shutil
import subprocess

import pytest

from bench.peers import COMMITS, MissingPeer, Peers, fetch

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture
def origin(tmp_path):
    """Its address, and three commits, in which `src/file.txt` holds 0, 1 and 2."""
    folder, commits = tmp_path / "origin", []
    (folder / "src").mkdir(parents=True)

    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True).strip()

    git("init", "--quiet")
    for number in range(3):
        (folder / "src/file.txt").write_text(str(number))
        git("add", ".")
        git("commit", "--quiet", "--no-gpg-sign", "--message", str(number))
        commits.append(git("rev-parse", "HEAD"))
    return folder.as_uri(), commits


def test_one_clone_gives_each_pinned_commit(origin, tmp_path):
    url, (first, second, third) = origin
    peers = Peers(tmp_path / "peers")
    fetch(peers.folder / "nki-library", url, (second,))
    with pytest.raises(MissingPeer, match=r"bench\.peers"):
        peers.tree_at("nki-library", third)
    fetch(peers.folder / "nki-library", url, (third, first))
    assert peers.path("nki-library", "src/file.txt").read_text() == "1"
    assert (peers.tree_at("nki-library", third) / "src/file.txt").read_text() == "2"
    assert peers.text_at("nki-library", first, "src/file.txt") == "0"


def test_a_plain_folder_stands_for_the_first_commit_alone(tmp_path):
    (tmp_path / "nki-library").mkdir()
    (tmp_path / "nki-library/file.txt").write_text("text")
    main, release = COMMITS["nki-library"]
    assert Peers(tmp_path).text_at("nki-library", main, "file.txt") == "text"
    with pytest.raises(MissingPeer, match="must be a git clone"):
        Peers(tmp_path).tree_at("nki-library", release)
