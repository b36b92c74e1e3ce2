"""Named VMs: their records, and changing one while it serves."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import CANNOT_START, MODEL, NAME, ROOT, goes_on, is_alive, wait_until
from remote_mock import CHAT, ask, record, tagged

pytest_plugins = ["remote_mock"]

QUICK = ("--driver", "process", "--ctx", "1024")


@pytest.fixture
def own_store(home, model_file):
    """A home with a store of its own, and in it the model `mine`."""
    (home.path / "models").unlink()
    home.run("pull", shutil.copy(model_file, home.path / "mine.gguf"))
    return home


def test_a_record_keeps_what_a_change_does_not_name(home, model_file):
    home.run("vm", "create", "Prod", "--model", MODEL, "--ctx", "2k", "--", "--temp", "0")
    home.run("vm", "set", "prod", "--shares", "3", "--bandwidth-limit", "2GB/s", "--idle", "90s")
    shown = home.json("vm", "show", "PROD")
    assert (shown["name"], shown["model"], shown["state"]) == ("Prod", NAME, "stopped")
    assert shown["model_sha256"] in model_file.name
    expected = {"ctx": 2048, "shares": 3, "idle": "1m 30s", "flags": ["--temp", "0"]}
    assert shown["settings"].items() >= expected.items()
    assert "--bandwidth-limit 2.00 GB/s" in home.run("vm", "show", "prod").stdout
    assert home.json("plan", "prod", "--bandwidth", "1GB/s")["ctx"] == 2048

    assert "record alone, since the VM is stopped" in home.run("vm", "snapshot", "prod", "a").stderr
    home.run("vm", "set", "prod", "--reset", "--driver", "native")
    assert home.json("vm", "show", "prod")["settings"]["ctx"] is None
    home.run("vm", "clone", "prod@a", "copy")
    home.run("vm", "restore", "prod", "a")
    assert [vm["settings"] for vm in home.json("vm", "ls")] == [shown["settings"]] * 2

    home.run("vm", "rm", "prod@a")
    assert [it["tag"] for it in home.json("vm", "snapshots", "prod")] == ["before-restore-1"]
    home.run("vm", "rm", "prod")
    assert [path.name for path in (home.path / "vms").iterdir()] == ["copy"]


def test_what_a_change_replaces_is_named_and_can_be_had_back(home):
    def flags():
        return home.json("vm", "show", "a")["settings"]["flags"]

    home.run("vm", "create", "a", "--model", MODEL, "--", "--temp", "0")
    assert "no change to undo" in home.run("vm", "undo", "a", status=1).stderr
    home.run("vm", "snapshot", "a", "first")
    assert "replaced `-- --temp 0`" in home.run("vm", "set", "a", "--", "--top-p", "0.9").stderr
    home.run("vm", "undo", "a")
    assert flags() == ["--temp", "0"]
    home.run("vm", "undo", "a")

    assert "a@before-restore-1" in home.run("vm", "restore", "a", "first").stderr
    assert "kept" not in home.run("vm", "restore", "a", "first").stderr
    assert "snapshot a@first" in home.run("vm", "restore", "a", "before-restore-1").stderr
    assert flags() == ["--top-p", "0.9"]
    assert len(home.json("vm", "snapshots", "a")) == 2


def test_wrong_calls_name_their_cause_and_change_nothing(home):
    home.run("remote", "add", "far", "--url", "https://a.example", "--model", "big")
    home.run("vm", "create", "a", "--model", MODEL, "--fallback", "far")
    home.run("vm", "snapshot", "a", "t")
    before = home.json("vm", "ls")
    for call, status, words in [
        ("vm create A", 1, "a VM A already"),
        ("vm create ../up", 2, "letters, digits"),
        ("vm create far", 1, "name of a remote"),
        ("vm clone a far", 1, "name of a remote"),
        ("vm clone a@t a", 1, "a VM a already"),
        ("vm clone a@nope b", 1, 'no snapshot "nope"'),
        ("vm snapshot a t", 1, "vm rm a@t"),
        ("vm snapshot a ../t", 2, "letters, digits"),
        ("vm rm a@", 2, "letters, digits"),
        ("vm set b --ctx 1k", 1, 'no VM "b"'),
        ("vm set a --model missing.gguf", 1, "missing.gguf"),
        ("vm set a --fallback near", 1, 'no remote "near"'),
        ("vm set a --autostart --idle 1m", 2, "never idled"),
        ("vm set a --driver native --shares 2", 2, "--shares has no meaning"),
        ("vm set a --driver native --bandwidth-limit 1GB/s", 2, "--bandwidth-limit has no"),
        ("vm start a", 1, "gateway is not running"),
        ("run a Hi --ctx 1k", 2, "vm set a"),
        ("remote rm far", 1, "fallback of a"),
        ("remote add a --url https://a.example --model m", 1, "name of a VM"),
    ]:
        assert words in home.run(*call.split(), status=status).stderr, call
    assert home.json("vm", "ls") == before


def test_a_damaged_or_newer_record_is_named_and_can_be_mended(home):
    home.run("vm", "create", "a", "--model", MODEL)
    home.run("vm", "snapshot", "a", "good")
    path = home.path / "vms/a/vm.json"
    path.write_text(json.dumps({"version": 2}))
    assert "has version 2" in home.run("vm", "show", "a", status=1).stderr
    assert "has version 2" in home.run("vm", "restore", "a", "good", status=1).stderr
    path.write_text("{")
    assert "vm.json is damaged" in home.run("vm", "ls").stderr
    home.run("vm", "restore", "a", "good")
    assert home.json("vm", "show", "a")["model"] == NAME


def test_a_model_stays_while_a_vm_or_a_snapshot_needs_it(own_store, model_file):
    home = own_store
    home.run("vm", "create", "a", "--model", "mine", *QUICK)
    home.run("vm", "snapshot", "a", "old")
    assert "the VM a needs the model mine" in home.run("rm", "mine", status=1).stderr
    home.run("vm", "set", "a", "--model", model_file)
    assert "vm rm a@old" in home.run("rm", "mine", status=1).stderr

    # The pin is on the files, whatever the name comes to stand for.
    pinned = home.json("show", "mine")["path"]
    assert pinned in home.run("pull", ROOT / "tests/formats/tiny.gguf", "--as", "mine").stderr
    home.run("vm", "restore", "a", "old")
    assert home.json("vm", "show", "a")["model_path"] == pinned
    home.run("vm", "rm", "a")
    home.run("rm", "mine")


def test_a_serving_vm_is_replaced_with_no_failed_request(home):
    def keep_asking():
        statuses = []
        while not done.is_set():
            statuses.append(server.complete("Hi", 3, model="a").status_code)
        return statuses

    def running():
        (row,) = wait_until(lambda: (rows := home.json("ps"))[1:] == [] and rows, "one VM")
        return row["driver"], row["pids"]

    home.run("vm", "create", "a", "--model", MODEL, "--autostart", "--parallel", "2", *QUICK)
    done = threading.Event()
    with home.serve() as server, ThreadPoolExecutor() as pool:
        _, first = running()
        assert "its driver cannot save memory" in home.run("vm", "snapshot", "a", "t").stderr
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            failed = home.run("vm", "set", "a", *CANNOT_START, status=1)
            assert "stays as it was" in failed.stderr
            assert running()[1] == first
            assert home.json("vm", "show", "a")["settings"]["device_memory"] is None

            with server.endless("a") as lines:
                home.run("vm", "set", "a", "--driver", "native", "--threads", "1")
                assert goes_on(lines, 20)
                assert all(map(is_alive, first))
            assert running()[0] == "native"
            assert not any(map(is_alive, first))
            home.run("vm", "restore", "a", "t")
            assert running()[0] == "process"
        finally:
            done.set()
        assert all(set(client.result()) == {200} for client in clients)


def test_a_replaced_vm_that_dies_under_its_last_request_leaves_the_list(home):
    home.run("vm", "create", "a", "--model", MODEL, *QUICK)
    with home.serve("a") as server, server.endless("a") as lines:
        old = server.status()["pids"]
        home.run("vm", "set", "a", "--ctx", "512")
        os.kill(old[0], signal.SIGKILL)
        assert any('"vm_failed"' in line for line in lines)
        assert [row["state"] for row in home.json("ps")] == ["running"]


def test_an_autostart_vm_is_never_evicted_and_a_broken_one_falls_back(home, mock):
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    home.run("vm", "create", "kept", "--model", MODEL, "--autostart", *QUICK)
    home.run("vm", "clone", "kept", "other")
    home.run("vm", "clone", "kept", "broken")
    home.run("vm", "set", "broken", "--autostart", "--fallback", "mock", *CANNOT_START)
    needs = home.json("plan", "kept", "--bandwidth", "1GB/s")["host_bytes"]
    (home.path / "config.toml").write_text(f"memory_limit = '{needs * 2.5}B'")
    with home.serve() as server:
        assert "Warning: broken did not start" in server.log.read_text()
        server.http.post(CHAT, json=ask(model="broken"), headers=tagged("fell")).raise_for_status()
        assert record(home, "fell").items() >= {"target": "broken", "vm": "mock"}.items()
        listed = {model.id for model in server.openai.models.list()}
        assert listed >= {"kept", "other", "broken", NAME}
    home.run("vm", "rm", "broken")

    (home.path / "config.toml").write_text(f"memory_limit = '{needs * 1.05}B'")
    key = home.run("key", "add", "admin", "--admin").stdout.strip()
    with home.serve() as server:
        server.http.headers["Authorization"] = f"Bearer {key}"
        assert server.complete("Hi", 1, model="other").status_code == 503
        server.greedy("Hi", 1, model="kept")

        # An admin may take snapshots over the network, but may not name a file of the host.
        orders = "/control/orders/kept"
        assert server.http.post(orders, json={"order": "snapshot", "tag": "t"}).status_code == 200
        stored = json.loads((home.path / "vms/kept/vm.json").read_text())
        assert server.http.post(orders, json={"order": "set", "record": stored}).status_code == 403
