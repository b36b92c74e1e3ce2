"""The lume driver, against a stand-in for Lume that runs the real llama-server."""

import json
import os
import signal
import sys
from pathlib import Path

import httpx
import pytest

from harness import MODEL, NAME, is_alive, wait_until

# The guests' 8 GB are only a number here.
LUME = ["--driver", "lume", "--force"]
PROMPT = "The history of the printing press begins"


class Lume:
    def __init__(self, path):
        self.path = path
        (path / "vms").mkdir()
        self.inject()
        program = Path(__file__).with_name("lume_stand_in.py")
        (path / "lume").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{program}" "$@"\n')
        (path / "lume").chmod(0o755)
        self.env = {"PATH": f"{path}:{os.environ['PATH']}", "LUME_STAND_IN": str(path)}

    def inject(self, **faults):
        (self.path / "faults.json").write_text(json.dumps(faults))

    def calls(self, command=None):
        calls = map(json.loads, (self.path / "calls").read_text().splitlines())
        return [call for call in calls if command in (None, call[1]) and "--help" not in call]

    def vms(self, kind):
        return [path for path in (self.path / "vms").iterdir() if f"-{kind}-" in path.name]

    def guest(self):
        (path,) = self.vms("run")
        return path / "disk", json.loads((path / "config.json").read_text())

    def servers(self):
        """The processes of its guests, which are known by their home."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if f"HOME={self.path}".encode() in (process / "environ").read_bytes():
                    found.append(int(process.name))
            except OSError:
                continue
        return found


@pytest.fixture
def lume(home, tmp_path):
    lume = Lume(tmp_path)
    home.env |= lume.env
    yield lume
    wait_until(lambda: not lume.servers(), "the guests' processes to end", timeout=10)


def test_a_guest_is_cloned_secured_served_and_deleted(home, lume, model_file):
    with home.serve(MODEL, "--driver", "native") as server:
        native = server.greedy(PROMPT, 16)
    lume.inject(matrix="true")
    awkward = "it's $(a) `b`; c"
    with home.serve(MODEL, *LUME, "--", "--reasoning-budget-message", awkward) as server:
        assert server.greedy(PROMPT, 16) == native
        status, (disk, config) = server.status(), lume.guest()
        assert (status["driver"], status["accel"], status["warnings"]) == ("lume", "vz", [])
        rule = 1.5 * model_file.stat().st_size + 8e9
        assert rule <= config["memorySize"] == status["guest_memory_bytes"] < rule * 1.1
        assert (disk / "password").read_text() != "lume"
        direct = httpx.get(f"http://{config['ipAddress']}:18080/props", trust_env=False)
        assert direct.status_code == 401
        words = [Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in lume.servers()]
        assert any(awkward in line for line in words)
        logs = server.logs()
        assert "GPU: unlocked" in logs
        assert "secret-little" not in logs
        assert "It has a network" in server.log.read_text()
    assert NAME in home.run("usage", "--by", "model").stdout
    assert lume.vms("run") == []
    assert {call[0] for call in lume.calls()} == {"false"}
    (run,) = lume.calls("run")
    assert run[-2:] == ["--vnc", "disabled"]
    assert run[run.index("--shared-dir") + 1].endswith(":ro")

    home.run("run", MODEL, "Hi", *LUME, "--", "-n", "1")
    assert len(lume.calls("pull")) == 1


def test_a_capped_gpu_and_open_vnc_are_warned_of(home, lume):
    lume.inject(matrix="false", old=True, slow=True)
    with home.serve(MODEL, *LUME, "--image", "sequoia=/a b.ipsw") as server:
        vnc, capped = server.status()["warnings"]
        assert "cannot turn VNC off" in vnc
        assert "CAPPED" in capped
        assert "defaults write com.apple.gpusw.ParavirtualizedGraphics" in capped
        assert "CAPPED" in server.log.read_text()
    assert lume.calls("create")[0][-4:] == ["--ipsw", "/a b.ipsw", "--unattended", "sequoia"]
    checks = {check["name"]: check for check in home.json("doctor")["checks"]}
    assert not checks["lume"]["ok"]
    assert checks["macOS guests' GPU"]["fix"].startswith("defaults write")


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        ({"download": "No space left on device"}, "`lume pull` failed: No space left on device"),
        ({"boot": "The virtual machine failed to start"}, "The virtual machine failed to start"),
        ({"password": "another"}, "cannot log in to the guest"),
        ({"dscl": True}, "default password could not be replaced"),
    ],
)
def test_a_failed_start_names_its_cause_and_leaves_no_clone(home, lume, faults, words):
    lume.inject(**faults)
    assert words in home.run("run", MODEL, "Hi", *LUME, status=1).stderr
    assert lume.vms("run") == []
    if "download" in faults:
        lume.inject()
        home.run("run", MODEL, "Hi", *LUME, "--", "-n", "1")
        assert len(lume.vms("image")) == 1


def test_what_cannot_work_is_refused(home, lume):
    def refusal(*flags, status):
        return home.run("run", MODEL, "Hi", *flags, status=status).stderr

    assert "invalid argument: --nonsense" in refusal(*LUME, "--", "--nonsense", status=1)
    assert "Lume has no VM mine" in refusal(*LUME, "--image", "mine", status=1)
    assert "will not do as --image" in refusal(*LUME, "--image", "a b", status=2)
    assert "--shares has no meaning" in refusal(*LUME, "--shares", "2", status=2)
    assert "--image has no meaning" in refusal("--image", "tahoe", status=2)
    assert "only two macOS" in home.run("bench", MODEL, *LUME, "--vms", "2", status=2).stderr
    (lume.path / "lume").unlink()
    assert "brew install lume" in refusal(*LUME, status=1)


def test_a_guest_that_dies_is_replaced_and_a_killed_gateways_disk_is_swept(home, lume):
    with home.serve(MODEL, *LUME) as server:
        first, config = lume.guest()
        os.kill(config["pid"], signal.SIGKILL)
        wait_until(lambda: not first.exists(), "its disk to go")
        wait_until(lambda: server.complete(PROMPT, 1).status_code == 200, "another guest")
        _, config = lume.guest()
        server.process.kill()
        wait_until(lambda: not is_alive(config["pid"]), "the guest to end")
    assert len(lume.vms("run")) == 1
    home.run("prune")
    assert lume.vms("run") == []


@pytest.mark.slow
def test_snapshots_are_disk_clones_and_a_third_guest_is_refused(home, lume):
    home.run("vm", "create", "prod", "--model", MODEL, *LUME)
    with home.serve("prod") as server:
        (lume.guest()[0] / "note").write_text("kept")
        assert "with its disk" in home.run("vm", "snapshot", "prod", "good").stderr
        (lume.guest()[0] / "note").write_text("spoilt")
        home.run("vm", "restore", "prod", "good")
        wait_until(lambda: len(lume.vms("run")) == 1, "the old guest to go")
        assert (lume.guest()[0] / "note").read_text() == "kept"

        for name in ("second", "third"):
            home.run("vm", "clone", "prod@good", name)
        # Or one would make way for the third's memory.
        for name in ("prod", "second"):
            home.run("vm", "set", name, "--autostart")
        wait_until(lambda: len(lume.vms("run")) == 1, "the old guest to go")
        server.greedy(PROMPT, 1, model="second")
        boots = len(lume.calls("run"))
        assert "at most 2 macOS guests" in server.complete(PROMPT, 1, model="third").text
        assert len(lume.calls("run")) == boots
    for name in ("prod", "second", "third"):
        assert len(lume.vms("kept")) == 1
        home.run("vm", "rm", name)
    assert lume.vms("kept") == []


@pytest.mark.slow
def test_eval_keeps_to_two_guests(home, lume, tmp_path):
    cases = tmp_path / "cases.jsonl"
    cases.write_text('{"prompt": "Hi", "contains": "zzz"}\n' * 4)
    home.run("vm", "create", "mac", "--model", MODEL, *LUME)
    done = home.run("eval", cases, "mac", "--max-parallel", "4", "--max-tokens", "2")
    assert "2 at a time, not 4" in done.stderr
    assert len(lume.calls("run")) == 2


@pytest.mark.slow
def test_bench_measures_it(home, lume):
    flags = ["--rounds", "3", "--tokens", "8", "--prompt-tokens", "0"]
    report = home.json("bench", MODEL, *LUME, *flags)
    assert report["conditions"]["driver"] == "lume"
    assert report["decode"]["share"] > 0
