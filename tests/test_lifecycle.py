"""`run`, `ps`, `stop` and `logs`, and what is left when the gateway ends."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from harness import BINARY, MODEL, NAME, is_alive, wait_until

GREEDY = ("--", "--temp", "0", "-n", "7")
PARIS = "The capital of France is Paris."


def test_run_streams_one_answer_from_a_vm_of_its_own(home):
    done = home.run("run", MODEL, "What is the capital of France?", *GREEDY)
    assert done.stdout == f"{PARIS}\n"
    assert "The guest" in done.stderr
    assert list((home.path / "run").iterdir()) == []


def test_run_reads_a_piped_prompt_and_serves_a_file_in_place(home, model_file):
    link = home.path / "it's, a.gguf"
    os.link(model_file, link)
    prompt = "What is the capital of France?\r\n".encode("utf-16")
    assert (
        home.run("run", link, "--driver", "process", *GREEDY, stdin=prompt).stdout == f"{PARIS}\n"
    )


def test_ps_logs_and_stop(home):
    with home.serve(MODEL, "--ctx", "64") as server:
        row = server.status()
        assert (row["name"], row["model"], row["driver"]) == (NAME, NAME, "qemu")
        assert row["state"] == "running"
        assert row["accel"] in ("kvm", "emulated")
        # Each slot also has room for the largest grammar, which is untouched until one comes.
        assert row["guest_memory_bytes"] <= (384 + 64 * row["parallel"]) * 2**20
        assert f"{NAME}  running  qemu" in home.run("ps").stdout

        # `run` uses the gateway that is there.
        assert home.run("run", MODEL, "Say hello.").stdout.strip()
        assert server.status()["device_seconds"] > row["device_seconds"]

        command = [BINARY, "logs", MODEL, "-f"]
        with subprocess.Popen(command, env=home.env, stdout=subprocess.PIPE, text=True) as logs:
            first = logs.stdout.readline()
            home.run("stop", MODEL)
            rest = logs.stdout.read()
        assert first.startswith("nearmetal: Computing on")
        assert "model loaded" in rest
        assert rest.endswith("nearmetal: it was stopped\n")
        assert home.json("ps") == []
        assert not any(map(is_alive, row["pids"]))
        assert "no VM called" in home.run("stop", MODEL, status=1).stderr


def test_a_stored_model_starts_on_request(home):
    with home.serve("--driver", "native") as server:
        assert home.json("ps") == []
        assert server.complete("Hi", 1).status_code == 400
        # One who asks for a VM is not handed to a gateway that has none.
        assert "The guest" in home.run("run", MODEL, "Hi", "--driver", "qemu").stderr
        assert home.json("ps") == []
        server.greedy("Hi", 1, model=MODEL)
        row = server.status()
        assert (row["accel"], row["device_seconds"], row["guest_memory_bytes"]) == (
            "none",
            None,
            None,
        )


def test_the_guest_has_no_network_card_and_cannot_write_the_model(vm):
    options = Path(f"/proc/{vm.status()['pids'][1]}/cmdline").read_text().split("\0")
    devices = {
        options[at + 1].split(",")[0] for at, word in enumerate(options) if word == "-device"
    }
    assert "-nodefaults" in options
    assert devices == {"virtio-serial-pci", "virtconsole", "virtserialport", "virtio-blk-pci"}
    assert "read-only=on" in options[options.index("-blockdev") + 1]


@pytest.mark.parametrize(
    ("driver", "processes", "how"),
    [
        ("qemu", 3, signal.SIGINT),
        ("qemu", 3, signal.SIGKILL),
        ("process", 3, signal.SIGKILL),
        ("native", 1, signal.SIGKILL),
    ],
)
def test_processes_are_jailed_and_end_with_the_gateway(home, driver, processes, how):
    (home.path / "config.toml").write_text("shutdown_grace = 0")
    with home.serve(MODEL, "--driver", driver) as server:
        pids = server.processes()
        assert len(pids) == processes
        for pid in pids:
            status = Path(f"/proc/{pid}/status").read_text()
            assert "NoNewPrivs:\t1" in status
            assert "Seccomp:\t2" in status
            assert b"NEARMETAL_HOME" not in Path(f"/proc/{pid}/environ").read_bytes()
        stream = server.endless_stream()
        server.process.send_signal(how)
        assert server.process.wait(timeout=30) == (0 if how == signal.SIGINT else -how)
        wait_until(lambda: not any(map(is_alive, pids)), "the VM to end", timeout=10)
        stream.close()
    assert "not running" in home.run("ps", status=1).stderr
    with home.serve(MODEL, "--driver", "native"):
        assert len(list(home.path.glob("run/vm-*"))) == 1


def test_health_is_503_and_not_silence_while_a_model_is_fetched(home):
    def health(route=""):
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/health{route}", timeout=30, trust_env=False)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = home.env | {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        command = [BINARY, "serve", "org/repo", "--listen", str(port)]
        with subprocess.Popen(command, env=env) as process:
            answers = [wait_until(health, "an answer"), health("/ready"), health("/live")]
            process.send_signal(signal.SIGINT)
    assert ([it.status_code for it in answers], process.returncode) == ([503, 503, 200], 0)
