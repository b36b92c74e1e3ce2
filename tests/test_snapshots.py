"""Saving real VMs and bringing them back."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clients import add_key, bearer
from harness import BINARY, ENGINE, MODEL, NAME, Home, goes_on, is_alive, share_builds, wait_until

PROMPT = "The quick brown fox jumps over the lazy dog. " * 12 + "Then"
HEADER = struct.Struct("<8sIIQ")


def continuation(server, vm):
    """Greedy tokens with their log-probabilities, and how much of the prompt had to be computed."""
    answer = server.complete(PROMPT, 12, model=vm, logprobs=1).json()
    tokens = answer["choices"][0]["logprobs"]["content"]
    return [(token["id"], token["logprob"]) for token in tokens], answer["timings"]["prompt_n"]


def row(home, name):
    return next((row for row in home.json("ps") if row["name"] == name), {"state": "stopped"})


@pytest.fixture(scope="module")
def saved(new_home):
    """A home whose VM `a` has the snapshot `warm`, and what that VM said right after it."""
    # Makes a boot snapshot. Their key has the model's ctime, which other tests' hard links change.
    with new_home().serve(MODEL):
        pass
    home = new_home()
    home.run("vm", "create", "a", "--model", MODEL)
    with home.serve("a") as server:
        assert server.status()["resumed"], "the first boot of this model left a ready snapshot"
        assert continuation(server, "a")[1] > 100
        assert "with its memory" in home.run("vm", "snapshot", "a", "warm").stderr
        return home, continuation(server, "a")


@pytest.fixture
def home(new_home, saved):
    """A copy of that home."""
    home = new_home()
    shutil.copytree(saved[0].path / "vms", home.path / "vms")
    return home


@pytest.fixture
def expected(saved):
    assert saved[1][1] == 1
    return saved[1]


def test_a_resume_leaves_the_weights_in_the_page_cache(home):
    (model,) = [Path(it["path"]) for it in home.json("ls") if it["name"] == NAME]
    with home.serve("a") as server:
        assert server.status()["resumed"]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        size = len(model.read_bytes())
        from_disk = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    assert from_disk < size / 10


def test_a_restored_vm_and_its_clones_go_on_where_it_was(home, expected):
    home.run("vm", "restore", "a", "warm")
    home.run("vm", "clone", "a@warm", "b")
    (listed,) = home.json("vm", "snapshots", "a")
    status = os.stat(listed["path"])
    assert (status.st_nlink, status.st_mode & 0o777, listed["state"]) == (3, 0o600, True)
    assert (home.path / "vms/b").stat().st_mode & 0o777 == 0o700
    assert status.st_size < 200e6

    time.sleep(3)
    with home.serve("a", "b") as server:
        assert [continuation(server, name) for name in "ab"] == [expected] * 2
        before = time.time()
        answers = [server.complete("Hi", 12, model=name, temperature=2).json() for name in "ab"]
        assert all(before - 1.5 < answer["created"] <= time.time() for answer in answers)
        assert answers[0]["id"] != answers[1]["id"]
        assert answers[0]["choices"] != answers[1]["choices"]

        server.greedy("Another prompt, which is not in the snapshot", 1, model="a")
        assert "it is serving" in home.run("vm", "restore", "a", "warm").stderr
        home.run("vm", "clone", "a", "c")
        assert [continuation(server, name) for name in "ac"] == [expected] * 2
        again = server.complete("Another prompt, which is not in the snapshot", 1, model="a")
        assert again.json()["timings"]["cache_n"] == 0


def test_a_snapshot_lets_requests_finish_and_queues_new_ones(home):
    def held_request():
        request = pool.submit(server.greedy, "Hi", 2)
        # The snapshot has a place in the queue too.
        wait_until(lambda: request.done() or server.status()["queued"] == 2, "an answer or a wait")
        return None if request.done() else request

    home.run("vm", "set", "a", "--parallel", "2", "--ctx", "2k")
    with home.serve("a") as server, ThreadPoolExecutor() as pool:
        with server.endless("a") as lines:
            snapshot = pool.submit(home.run, "vm", "snapshot", "a", "late")
            queued = wait_until(held_request, "the snapshot to hold requests back")
            assert goes_on(lines, 60)
            assert (snapshot.done(), queued.done()) == (False, False), "a slot is free for it"
        assert "with its memory" in snapshot.result().stderr
        queued.result()


def test_an_idle_vm_is_suspended_and_outlasts_its_gateway(home):
    def await_suspension():
        wait_until(lambda: row(home, NAME)["state"] == "suspended", "the suspension")

    with home.serve("--idle", "1s") as server:
        continuation(server, MODEL)
        expected, pids = continuation(server, MODEL), row(home, NAME)["pids"]
        await_suspension()
        assert not any(map(is_alive, pids))
        # Wherever in the suspension a request arrives, it finds the cache.
        for pause in (0, 1.2, 1.5, 1.7):
            time.sleep(pause)
            assert continuation(server, MODEL) == expected
        await_suspension()
    with home.serve("--idle", "1s") as server:
        assert row(home, NAME).items() >= {"state": "suspended", "pids": []}.items()
        assert continuation(server, MODEL) == expected
        await_suspension()
        home.run("stop", MODEL)
        assert (home.json("ps"), list((home.path / "suspended").iterdir())) == ([], [])


def test_automatic_snapshots_keep_to_their_budget(home, tmp_path):
    # A cache of its own for snapshots, as the budget counts those of every home that shares one.
    for name in ("engines", "kernels", "sources", "work", "images", "packs"):
        (tmp_path / name).symlink_to(home.cache / name)
    home = Home(home.path, tmp_path)
    (home.path / "config.toml").write_text("snapshot_budget = '200MB'")
    home.run("vm", "restore", "a", "warm")
    home.run("vm", "set", "a", "--idle", "1s")
    home.run("vm", "clone", "a", "b")
    with home.serve() as server:
        for name in "ab":
            server.greedy("Hi", 1, model=name)
            wait_until(lambda name=name: row(home, name)["state"] == "suspended", "a suspension")
        assert [row["name"] for row in home.json("ps")] == ["b"]
        assert "with its memory" in home.run("vm", "snapshot", "b", "asleep").stderr


def rewrite(path, change):
    """Changes a snapshot's bytes or its index, and makes its checksums hold again."""
    data = bytearray(path.read_bytes())
    magic, version, _, offset = HEADER.unpack_from(data)
    index = json.loads(data[offset:])
    parts = {
        name: memoryview(data)[extent["offset"] :][: extent["bytes"]]
        for name, extent in index["parts"].items()
    }
    change(index, parts)
    for name, part in parts.items():
        index["parts"][name]["crc32"] = zlib.crc32(part)
    text = json.dumps(index).encode()
    head = HEADER.pack(magic, version, zlib.crc32(text), offset)
    path.write_bytes(head + data[HEADER.size : offset] + text)


def forget_kernels(value):
    """The first release stored none."""
    if isinstance(value, dict):
        for key in ("kernels", "--kernels"):
            value.pop(key, None)
        for inner in value.values():
            forget_kernels(inner)


def forget_slots(index, _):
    """The first release had one slot of 4,096 tokens by default, and stored nothing about it."""
    state, settings = index["manifest"]["state"], index["manifest"]["record"]["settings"]
    del (
        state["contents"],
        state["guest"]["capacity"],
        settings["most_capacity"],
        settings["prompt_cache"],
    )
    state["conditions"]["--ctx"] = "the default"
    settings["ctx"] = settings["parallel"] = None


def test_a_guest_from_a_host_with_another_tsc_rate_changes_its_clock(home, expected):
    def move(index, _):
        index["manifest"]["state"]["guest"]["tsc_mhz"] *= 2

    shutil.copy(
        home.path / "vms/a/snapshots/warm.snapshot", home.path / "vms/a/snapshots/far.snapshot"
    )
    rewrite(home.path / "vms/a/snapshots/far.snapshot", move)
    with home.serve() as server:
        for tag in ("warm", "far"):
            home.run("vm", "clone", f"a@{tag}", tag)
            assert continuation(server, tag) == expected
            assert ("clocksource" in home.run("logs", tag).stdout) == (tag == "far")


def test_a_snapshot_that_names_no_slots_keeps_its_size_and_serves_no_key(home):
    home.run("vm", "create", "old", "--model", MODEL, "--ctx", "4096", "--parallel", "1")
    with home.serve("old") as server:
        then, _ = continuation(server, "old")
        home.run("vm", "snapshot", "old", "t")
        rewrite(home.path / "vms/old/snapshots/t.snapshot", forget_slots)
        for name in ("keyless", "keyed"):
            home.run("vm", "clone", "old@t", name)
        home.run("vm", "clone", "old@t", "cold", "--cold")
        assert continuation(server, "keyless") == (then, 1)
        server.http.headers.update(bearer(add_key(home, "b")))
        assert continuation(server, "keyed")[1] > 100
        assert continuation(server, "keyed") == (then, 1)
        assert server.http.get("/v1/models/cold").json()["context_length"] == 4096
        assert [row(home, "keyed")[it] for it in ("resumed", "ctx", "parallel")] == [True, 4096, 1]
        home.run("vm", "set", "cold", "--reset")
        assert server.http.get("/v1/models/cold").json()["context_length"] == 8192


def test_a_snapshot_that_names_no_kernels_keeps_the_engines_until_it_is_moved(home, expected):
    home.run("vm", "create", "old", "--model", MODEL, *ENGINE)
    with home.serve("old") as server:
        continuation(server, "old")
        home.run("vm", "snapshot", "old", "t")
        then = continuation(server, "old")
        assert then != expected
        rewrite(home.path / "vms/old/snapshots/t.snapshot", lambda index, _: forget_kernels(index))
        home.run("vm", "clone", "old@t", "copy")
        assert continuation(server, "copy") == then
        assert row(home, "copy")["kernels"] == "engine"

        # The KV cache is the engine's, so it does not come along.
        home.run("vm", "set", "copy", "--kernels", "auto")
        tokens, computed = continuation(server, "copy")
        assert tokens == expected[0]
        assert computed > 100


def write_out_of_bounds(frames):
    """Moves the first Write command of the device's state far past the end of its buffer."""
    at = 0
    while struct.unpack_from("<I", frames, at + 16)[0] != 7 or at == 0:
        at += 8 + struct.unpack_from("<Q", frames, at)[0]
    struct.pack_into("<Q", frames, at + 32, 1 << 40)


def test_a_damaged_snapshot_is_named_and_the_vm_starts_without_it(home):
    path = home.path / "vms/a/snapshots/warm.snapshot"
    good = path.read_bytes()
    middle = len(good) // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    with home.serve("a") as server:
        pids = server.status()["pids"]
        for bad, words in [
            (flipped, "is damaged: its private part fails its checksum"),
            (good[:-9], "is damaged: it is cut short"),
            (b"<html>", "is damaged: it does not begin"),
            (good[:8] + struct.pack("<I", 2) + good[12:], "has version 2"),
        ]:
            path.write_bytes(bad)
            assert (
                f"warm.snapshot {words}" in home.run("vm", "restore", "a", "warm", status=1).stderr
            )

        path.write_bytes(good)
        rewrite(path, lambda _, parts: write_out_of_bounds(parts["device"]))
        error = home.run("vm", "restore", "a", "warm", status=1).stderr
        assert "stays as it was" in error
        assert "refused: a command breaks the rule" in error
        assert server.status()["pids"] == pids

        path.write_bytes(good)
        home.run("vm", "clone", "a@warm", "b")
        path.write_bytes(flipped)
        server.greedy("Hi", 1, model="b")
        assert "base.snapshot is damaged" in home.run("ps").stderr
        assert "from the record alone" in home.run("vm", "clone", "a@warm", "c", "--cold").stderr


def lacking(word, folder):
    """A `PATH` with a QEMU that does not know `word`. It is a copy, as the jail stops a wrapper."""
    real = Path(shutil.which("qemu-system-x86_64")).resolve()
    (folder / "bin").mkdir()
    for name in ("lib", "share"):
        (folder / name).symlink_to(real.parents[1] / name)
    copy = folder / "bin" / real.name
    copy.write_bytes(real.read_bytes().replace(word + b"\0", word.upper() + b"\0"))
    copy.chmod(0o755)
    return f"{copy.parent}:{os.environ['PATH']}"


@pytest.mark.slow
def test_a_vm_goes_on_when_qemu_refuses_to_save_it(home, tmp_path):
    home.env["PATH"] = lacking(b"x-ignore-shared", tmp_path)
    home.run("vm", "create", "b", "--model", MODEL)
    with home.serve("b") as server:
        text, status = server.greedy("Hi", 4, model="b"), server.status("b")
        assert "will be a boot too: QEMU cannot save the guest" in status["warnings"][0]
        assert "QEMU cannot save" in home.run("vm", "snapshot", "b", "tag", status=1).stderr
        assert server.greedy("Hi", 4, model="b") == text
        assert server.status("b")["pids"] == status["pids"]


@pytest.mark.slow
def test_a_vm_that_its_boot_snapshot_ends_boots_again(home, tmp_path):
    home.env["PATH"] = lacking(b"cont", tmp_path)
    with home.serve(MODEL) as server:
        server.greedy("Hi", 4)
        (warning,) = server.status()["warnings"]
        assert "failed during a snapshot" in warning
        assert warning.endswith("it boots without a snapshot")


def test_a_deleted_cache_costs_only_time(home, expected, tmp_path):
    home = Home(home.path, share_builds(tmp_path))
    home.run("vm", "restore", "a", "warm")
    with home.serve("a") as server:
        assert continuation(server, "a") == expected


def test_a_guest_that_was_saved_with_a_cache_for_all_keys_is_not_resumed(home):
    def add_flag(index, _):
        manifest, flags = index["manifest"], ["--cache-ram", "64"]
        manifest["record"]["settings"]["flags"] = flags
        manifest["state"]["conditions"]["what follows --"] = json.dumps(flags)

    rewrite(home.path / "vms/a/snapshots/warm.snapshot", add_flag)
    assert (
        '"--cache-ram", "64"], and is now []'
        in home.run("vm", "restore", "a", "warm", status=1).stderr
    )
    home.run("vm", "restore", "a", "warm", "--cold")


@pytest.mark.slow
def test_kill_9_at_any_point_loses_no_earlier_snapshot(home, expected):
    def kill_during(order, delay):
        with home.serve("a") as server:
            pids = server.status()["pids"]
            with subprocess.Popen([BINARY, "vm", *order], env=home.env, stderr=subprocess.DEVNULL):
                time.sleep(delay)
                server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)), "its processes to end")

    with home.serve("a"):
        start = time.monotonic()
        home.run("vm", "snapshot", "a", "timed")
        whole = time.monotonic() - start
    for step in range(1, 6):
        kill_during(["snapshot", "a", f"cut-{step}"], whole * step / 5)
        kill_during(["restore", "a", "warm"], whole * step / 4)

    # Whatever is listed is whole, and what is not is swept.
    tags = [listed["tag"] for listed in home.json("vm", "snapshots", "a")]
    assert tags[:2] == ["warm", "timed"]
    for tag in reversed(tags):
        assert "with its memory" in home.run("vm", "restore", "a", tag).stderr
    with home.serve("a") as server:
        assert continuation(server, "a") == expected
        home.run("vm", "snapshot", "a", "last")
    assert list(home.path.glob("vms/**/.draft-*")) == []
