"""On a full disk, which is a tmpfs in a namespace, removals work and failures change nothing."""

import json
import subprocess
from pathlib import Path

import pytest

from clients import add_key, bearer
from harness import BINARY, ROOT, Home, wait_until


class SmallHome(Home):
    """A home on a disk that only the namespaces of the process `pid` have."""

    def __init__(self, path, cache, pid):
        super().__init__(path, cache)
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self.outside = Path(f"/proc/{pid}/root{path}")

    def run(self, *args, status=0, stdout=subprocess.PIPE):
        command = [*self.enter, BINARY, *args]
        done = subprocess.run(
            command, env=self.env, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False
        )
        assert done.returncode == status, done.stderr
        return done

    def fill(self):
        """Uses up the blocks and the inodes, so that not even a folder can be made."""
        with pytest.raises(OSError, match="No space"), (self.outside / "filler").open("ab") as file:
            file.write(bytes(4 << 20))
        for number in range(100):
            try:
                (self.outside / f"filler{number}").touch()
            except OSError:
                return
        pytest.fail("there are inodes left")


@pytest.fixture
def small(tmp_path, cache):
    script = 'mount -t tmpfs -o size=2m,nr_inodes=100 none "$0" && echo mounted && read _'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield SmallHome(tmp_path, cache, holder.pid)


def test_a_running_gateway_sees_keys_revoked_rotated_and_narrowed(small):
    keys = {name: add_key(small, name) for name in ("gone", "rotated", "narrowed")}
    for name in ("kept", "other"):
        small.run("remote", "add", name, "--url", "http://127.0.0.1:1", "--model", "m")
    with small.serve(wrapper=small.enter) as server:

        def models(key):
            small.fill()
            answer = server.http.get("/v1/models", headers=bearer(key))
            return [it["id"] for it in answer.json()["data"]] if answer.is_success else 401

        assert [models(key) for key in keys.values()] == [["kept", "other"]] * 3
        small.run("key", "rm", "gone")
        assert models(keys["gone"]) == 401
        new = small.run("key", "rotate", "rotated").stdout.strip()
        assert models(keys["rotated"]) == 401
        small.run("key", "set", "narrowed", "--target", "other", "--rate", "1000/min")
        assert models(keys["narrowed"]) == ["other"]
        small.run("remote", "rm", "other")
        assert models(new) == ["kept"]


def test_without_a_gateway_things_are_removed_and_a_failure_changes_nothing(small):
    for name in ("a", "b"):
        add_key(small, name)
    small.run("pull", ROOT / "tests/formats/tiny.gguf")
    small.fill()
    before = json.loads((small.outside / "keys.json").read_text())
    assert "No space" in small.run("key", "set", "a", "--target", "x" * 70_000, status=1).stderr
    # A secret that cannot be printed would be lost.
    with (small.outside / "filler0").open("w") as file:
        for change in (["add", "c"], ["rotate", "a"]):
            assert "nothing has changed" in small.run("key", *change, status=1, stdout=file).stderr
    assert json.loads((small.outside / "keys.json").read_text()) == before

    small.run("key", "rm", "a")
    assert [key["name"] for key in small.json("key", "ls")] == ["b"]
    small.fill()
    small.run("rm", "tiny")
    assert small.json("ls") == []
    small.fill()
    small.run("prune")


def test_a_change_that_fails_leaves_a_vm_its_record_and_its_suspended_state(
    small, tmp_path_factory
):
    def ask():
        server.http.post("/v1/embeddings", json={"model": "a", "input": "a"}).raise_for_status()
        wait_until(lambda: server.status()["state"] == "suspended", "the suspension")

    # The guest's memory is larger than the disk.
    (small.outside / "suspended").symlink_to(tmp_path_factory.mktemp("suspended"))
    small.run("vm", "create", "a", "--model", ROOT / "tests/formats/tiny.gguf")
    small.run("vm", "snapshot", "a", "t")
    small.run("vm", "set", "a", "--idle", "1s")
    with small.serve(wrapper=small.enter) as server:
        ask()
    before = small.json("vm", "ls")
    assert before[0]["state"] == "suspended"
    small.fill()
    for change in ("set a --ctx 64", "restore a t", "undo a", "snapshot a u", "clone a b"):
        assert "No space" in small.run("vm", *change.split(), status=1).stderr
    assert small.json("vm", "ls") == before
