"""Weights that are overwritten or damaged never give a wrong answer."""

import json
import mmap
import os
import shutil
from pathlib import Path

import pytest

from harness import Home, share_builds, wait_until

QUICK = ("--driver", "process", "--ctx", "512")
PROMPT = "The capital of France is"


@pytest.fixture
def home(tmp_path):
    """A home with a store and packs of its own."""
    (tmp_path / "cache").mkdir()
    return Home(tmp_path, share_builds(tmp_path / "cache"))


@pytest.fixture
def mine(home, model_file):
    return Path(shutil.copyfile(model_file, home.path / "mine.gguf"))


def spoil(path):
    """Overwrites a megabyte of weights, and puts the date back."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\x21" * 2**20)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def answer(server, model):
    """The tokens and their log-probabilities, once the VM answers at all."""
    wait_until(lambda: server.complete("Hi", 1, model=model).status_code == 200, "an answer")
    return server.tokens(PROMPT, 4, model=model, cache_prompt=False)


def test_a_file_that_is_served_in_place_cannot_change_under_its_vm(home, mine, model_file):
    with home.serve(mine, *QUICK) as server:
        right = answer(server, "mine")
        with server.endless("mine") as lines:
            spoil(mine)
            assert "a file of its model is damaged or has changed" in "".join(lines)
        assert f"{mine} was changed while it was served" in server.cause()

        # Nor does the next VM serve it, until the file is back.
        assert server.complete(PROMPT, 4).status_code >= 500
        shutil.copyfile(model_file, mine)
        assert answer(server, "mine") == right

        # Another name or mode is no change.
        pids = server.status()["pids"]
        mine.chmod(0o600)
        os.link(mine, home.path / "link")
        assert (server.tokens(PROMPT, 4, cache_prompt=False), server.status()["pids"]) == (
            right,
            pids,
        )

        # `cp` first cuts the file short. The user may then ask for the new one.
        mine.write_bytes(model_file.read_bytes().replace(b"SmolLM2", b"SmolLM3"))
        assert server.complete(PROMPT, 4).status_code >= 500
        home.run("stop", "mine")
        assert server.tokens(PROMPT, 4) == right


def test_a_named_vm_and_a_pulled_file_have_their_own_copy_which_is_checked(home, mine, model_file):
    home.run("vm", "create", "a", "--model", mine, *QUICK)
    home.run("vm", "snapshot", "a", "t")
    home.run("pull", mine)
    (blob,) = (home.path / "models/blobs").iterdir()
    with home.serve("a") as server:
        right = answer(server, "a")
        mine.write_bytes(b"another model")
        home.run("vm", "restore", "a", "t")
        assert answer(server, "a") == right

        spoil(blob)
        assert server.complete(PROMPT, 4).status_code >= 500
        wait_until(lambda: not blob.exists(), "the next start to find the damage")
        assert "is missing or damaged" in home.run("vm", "restore", "a", "t", status=1).stderr
        home.run("pull", shutil.copyfile(model_file, mine))
        assert answer(server, "a") == right


def test_repacked_weights_are_checked_by_content_and_made_again(home, mine):
    with home.serve(mine, *QUICK) as server:
        right = answer(server, "mine")
        (pack,) = home.cache.glob("packs/*/*/weights")
        good = pack.read_bytes()
        spoil(pack)
        assert answer(server, "mine") == right

        home.run("stop", "mine")
        os.truncate(pack, 1000)
        assert server.tokens(PROMPT, 4) == right

        # A page that is dirty already can be written to with no trace, as a bad disk would.
        middle = slice(len(good) // 2, len(good) // 2 + 4096)
        with pack.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            home.run("stop", "mine")
            mapped[middle] = good[middle]
            server.greedy("Hi", 1)
            home.run("stop", "mine")
            mapped[middle] = bytes(4096)
        assert server.tokens(PROMPT, 4) == right
        assert pack.read_bytes() == good


def test_a_released_vm_whose_file_has_changed_does_not_start(home, mine, model_file):
    home.run("vm", "create", "a", "--model", mine, *QUICK)
    (blob,) = (home.path / "models/blobs").iterdir()
    record = home.path / "vms/a/vm.json"
    record.write_text(record.read_text().replace(json.dumps(str(blob)), json.dumps(str(mine))))
    blob.unlink()
    spoil(mine)
    for command in ("run a Hi", "vm set a"):
        assert "has changed: its SHA-256 was" in home.run(*command.split(), status=1).stderr

    shutil.copyfile(model_file, mine)
    home.run("vm", "set", "a")
    assert home.json("vm", "show", "a")["model_path"] == str(blob)
