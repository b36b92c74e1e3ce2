"""A VM that goes past a limit stops, alone, and its callers are told why."""

import os
import signal

import openai
import pytest

from harness import MODEL, NAME, goes_on, is_alive, wait_until


def test_the_quota_on_device_memory(home):
    call = ("run", MODEL, "Hi", "--driver", "process", "--device-memory", "8MiB")
    assert "past the quota of 8388608 on device memory" in home.run(*call, status=1).stderr


def test_a_graph_past_its_time_limit_stops_that_vm_and_no_other(home, model_file):
    other = home.path / "other.gguf"
    os.link(model_file, other)
    settings = ("--driver", "process", "--graph-timeout", "5s", "--threads", "1")
    with home.serve(MODEL, other, *settings) as server:

        def is_frozen_in_a_graph():
            os.kill(device, signal.SIGCONT)
            server.status(NAME)
            os.kill(device, signal.SIGSTOP)
            meter = server.status(NAME)["device"]
            return meter["requests"] > meter["replies"]

        device, survivor = server.status(NAME)["pids"][0], server.status("other")["pids"]
        stream = server.endless_stream()
        wait_until(is_frozen_in_a_graph, "a graph")
        with pytest.raises(openai.APIError, match="ran past the time limit of 5 s"):
            list(stream)
        assert not is_alive(device)
        assert server.greedy("1, 2, 3, 4, 5,", 6, model="other") == " 6, 7,"
        assert server.status("other")["pids"] == survivor


def test_a_server_that_freezes_under_a_request_is_ended(home):
    with home.serve(MODEL, "--driver", "process", "--graph-timeout", "3s") as server:
        stream = server.endless_stream()
        os.kill(server.status()["pids"][1], signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="has frozen"):
            list(stream)
        server.greedy("Hi", 1)


@pytest.mark.slow
def test_a_stopped_process_ends_its_vm_but_a_sleeping_host_does_not(home, new_home):
    drivers = {"guest": "qemu", "device": "process", "server": "native"}
    for role, driver in drivers.items():
        home.run("vm", "create", role, "--model", MODEL, "--driver", driver, "--ctx", "2048")
    with (
        new_home().serve(MODEL, "--driver", "process") as sleeper,
        home.serve(*drivers) as server,
        sleeper.endless(NAME) as dream,
    ):
        asleep = [sleeper.process.pid, *sleeper.processes()]
        try:
            for pid in asleep:
                os.kill(pid, signal.SIGSTOP)
            # The guest is idle, the server has a request, and the device is about to get one.
            stopped = {role: server.status(role)["pids"][-(role == "guest")] for role in drivers}
            with server.endless("server") as lines:
                for pid in stopped.values():
                    os.kill(pid, signal.SIGSTOP)
                assert server.complete("Hi", 1, model="device").status_code == 502
                assert "vm_failed" in "".join(lines)
            wait_until(lambda: not is_alive(stopped["guest"]), "the guest's end", 60)
        finally:
            for pid in reversed(asleep):
                os.kill(pid, signal.SIGCONT)
        causes = sorted(row["cause"] for row in home.json("requests", "--failed"))
        assert [cause.partition(",")[0] for cause in causes] == [
            f"{role} failed: the {role} was stopped by a signal" for role in ("device", "server")
        ]
        assert server.greedy("1, 2, 3, 4, 5,", 6, model="guest") == " 6, 7,"
        assert goes_on(dream, 100)
        assert sleeper.processes() == asleep[1:]


def test_a_vm_that_the_host_has_no_room_for_starts_only_by_force(home):
    call = ("run", MODEL, "Hi", "--driver", "process", "--ctx", "1024k", "--parallel", "16")
    assert "start it anyway with --force" in home.run(*call, status=1).stderr
    forced = home.run(*call, "--force", "--device-memory", "2MB", status=1)
    assert "--force" not in forced.stderr
    assert "Computing on" in forced.stderr
