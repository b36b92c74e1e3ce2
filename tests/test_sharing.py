"""VMs that share no executor: turns, limits, reserved cores and memory pressure.

How well the shares hold is for the benchmarks and the scheduler's own simulations.
"""

import ctypes
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from harness import MODEL, NAME, wait_until

QUICK = ("--driver", "process", "--ctx", "2048")
PRIVATE = ("--executor", "private")
PROMPT = "Once upon a time, in a small village,"


def rows(home):
    return {row["name"]: row for row in home.json("ps")}


def create(home, names, *settings):
    for name in names:
        home.run("vm", "create", name, "--model", MODEL, *QUICK, *settings)


def weights(pid):
    """The files that a process has mapped for sharing, and cannot write."""
    maps = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {line[5] for line in maps if line[1] == "r--s"}


@pytest.fixture(scope="module")
def pair(new_home):
    home = new_home()
    # With all the cores each, they have to take turns.
    threads = ("--threads", str(len(os.sched_getaffinity(0))))
    create(home, "a", *threads, *PRIVATE)
    create(home, "b", *threads)
    with home.serve("a", "b") as server:
        yield server


def test_vms_of_one_model_map_the_same_weights(pair, model_file):
    found = rows(pair.home)
    first, second = weights(found["a"]["pids"][0]), weights(found["b"]["executor_process"]["pid"])
    assert first == second
    assert str(model_file) in first
    assert any("/packs/" in path for path in first)


def test_taking_turns_changes_no_token(pair):
    # The prompt is long enough for its attention to be run in bands.
    alone = pair.tokens(PROMPT * 55, 16, model="a", cache_prompt=False)
    waited = rows(pair.home)["a"]["device"]["waiting_ns"]
    with pair.endless("b"):
        assert pair.tokens(PROMPT * 55, 16, model="a", cache_prompt=False) == alone
    assert rows(pair.home)["a"]["device"]["waiting_ns"] > waited + 15e6


def test_busy_vms_give_up_threads_and_a_short_context_keeps_its_tokens(home):
    def most_threads():
        """Over several turns."""
        counts, end = set(), time.monotonic() + 0.3
        while time.monotonic() < end:
            counts.add(len(os.listdir(f"/proc/{device}/task")))
            time.sleep(0.005)
        return max(counts)

    create(home, "a", *PRIVATE)
    create(home, "b")
    with home.serve("a", "b") as server:
        alone = server.tokens(PROMPT, 32, model="a", cache_prompt=False)
        device = rows(home)["a"]["pids"][0]
        with server.endless("a"):
            most = max(most_threads() for _ in range(5))
        with server.endless("b"):
            assert server.tokens(PROMPT, 32, model="a", cache_prompt=False) == alone
            with server.endless("a"):
                wait_until(lambda: most_threads() < most, "fewer threads", timeout=10)


def test_a_stream_goes_on_within_one_graph_of_a_prompt(pair):
    def meter():
        return rows(pair.home)["b"]["device"]

    body = {"model": "b", "prompt": [100] * 500, "max_tokens": 1, "stream": True}
    # It answers this only after the stream that an earlier test has left.
    pair.greedy("Hi", 1, model="b")
    graphs = meter()["graphs_run"]
    with pair.meanwhile(body):
        wait_until(lambda: (now := meter())["requests"] > now["replies"], "the prompt's graph")
        pair.greedy("Hi", 3, model="a")
        assert meter()["graphs_run"] == graphs


def test_the_vm_of_another_command_takes_turns_with_the_gateways(pair):
    waited = rows(pair.home)["a"]["device"]["waiting_ns"]
    with pair.endless("a"):
        pair.home.run("run", MODEL, "Hi", *QUICK, "--", "-n", "20", "--ignore-eos")
    assert rows(pair.home)["a"]["device"]["waiting_ns"] > waited + 100e6


@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGKILL])
def test_an_executor_that_hangs_or_dies_in_its_turn_blocks_no_other(pair, blow):
    pair.greedy("Hi", 1, model="b")
    executor = rows(pair.home)["b"]["executor_process"]["pid"]
    with pair.meanwhile({"model": "b", "prompt": [200] * 1500, "max_tokens": 1, "stream": True}):
        wait_until(
            lambda: (now := rows(pair.home)["b"]["device"])["requests"] > now["replies"], "b"
        )
        os.kill(executor, blow)
        try:
            pair.http.timeout = 20
            pair.greedy("Hi", 8, model="a")
        finally:
            pair.home.run("stop", "b")


def test_a_bandwidth_limit_and_a_reserved_core_hold(home):
    create(home, "a", "--bandwidth-limit", "500MB/s")
    (home.path / "config.toml").write_text("reserve_cores = 1\nreserve_bandwidth = '1MB/s'")
    with home.serve("a", MODEL, *QUICK) as server:
        assert "of which VMs get" in server.log.read_text()
        assert "a: it computes privately, as its --bandwidth-limit" in home.run("ps").stderr
        before, start = server.status("a")["device"]["bytes_read"], time.monotonic()
        server.greedy("Hi", 10, model="a")
        read = server.status("a")["device"]["bytes_read"] - before
        # A slow machine only makes this easier.
        assert 800e6 < read < 500e6 * (time.monotonic() - start + 0.1) + 40e6

        ours = os.sched_getaffinity(0)
        for pid in [*server.status("a")["pids"], server.status(NAME)["executor_process"]["pid"]]:
            for thread in Path(f"/proc/{pid}/task").iterdir():
                assert os.sched_getaffinity(int(thread.name)) < ours or len(ours) == 1

    (home.path / "config.toml").write_text("reserve_bandwidth = '90TB/s'")
    assert "reads only" in home.run("serve", "a", "--listen", "0", status=1).stderr


def test_under_memory_pressure_idle_vms_are_suspended_and_new_ones_refused(home, vm):
    def stall(percent):
        psi.write_text(f"some avg10={percent} avg60=0.00 avg300=0.00 total=1\n")

    psi = home.path / "psi"
    stall("0.00")
    (home.path / "config.toml").write_text(f"pressure_file = '{psi}'")
    home.run("vm", "create", "idle", "--model", MODEL)
    create(home, ["kept"], "--autostart")
    with home.serve("idle") as server:
        stall("42.00")
        wait_until(lambda: rows(home)["idle"]["state"] == "suspended", "the suspension")
        assert "under memory pressure" in home.run("ps").stderr
        assert "under memory pressure" in server.log.read_text()
        assert "nearmetal_memory_pressure 1" in server.http.get("/metrics").text
        refused = server.complete("Hi", 1, model="idle")
        assert (refused.status_code, "42% of the time" in refused.text) == (503, True)
        server.greedy("Hi", 1, model="kept")

        stall("0.00")
        server.greedy("Hi", 1, model="idle")
        assert "/suspended/" in home.run("logs", "idle").stdout


def page_out(pid):
    """Has the kernel reclaim the weights that a process has mapped. That takes CAP_SYS_NICE."""
    process_madvise, madv_pageout = 440, 21
    libc, pidfd = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    maps = Path(f"/proc/{pid}/maps").read_text()
    for addresses in re.findall(r"^(\w+)-(\w+) r--s", maps, re.M):
        start, end = (int(address, 16) for address in addresses)
        span = (ctypes.c_size_t * 2)(start, end - start)
        done = libc.syscall(process_madvise, pidfd, span, ctypes.c_size_t(1), madv_pageout, 0)
        assert done > 0, os.strerror(ctypes.get_errno())
    os.close(pidfd)


@pytest.mark.slow
def test_weights_that_are_paged_out_are_reported_only_under_pressure(home, model_file):
    # A named VM keeps its model in the store, which must not be the shared one.
    (home.path / "models").unlink()
    # Only pages that are clean, and that no other process has mapped, are reclaimed.
    copy = shutil.copy(model_file, home.path / "own.gguf")
    with open(copy, "rb") as file:
        os.fsync(file.fileno())
    psi = home.path / "psi"
    psi.write_text("some avg10=0.00 avg60=0.00 avg300=0.00 total=1\n")
    (home.path / "config.toml").write_text(f"pressure_file = '{psi}'")
    home.run("vm", "create", "m", "--model", copy, "--autostart", *QUICK, "--", "--no-repack")
    with home.serve("m") as server:

        def is_whole_after_an_answer():  # The host itself may take pages back at any time.
            server.greedy("Hi", 8)
            time.sleep(1)
            return server.status()["paged_out_bytes"] == 0

        def is_noticed():
            page_out(server.status()["executor_process"]["pid"])
            return server.status()["paged_out_bytes"] > 50e6

        assert is_whole_after_an_answer()
        assert not is_noticed()
        time.sleep(1)
        assert "paged out" not in server.log.read_text()

        psi.write_text("some avg10=42.00 avg60=0.00 avg300=0.00 total=1\n")
        wait_until(is_noticed, "it to be noticed", 30)
        assert "weights are being paged out" in home.run("ps").stderr
        assert "weights are being paged out" in server.log.read_text()
        assert 'nearmetal_vm_paged_out_bytes{vm="m"} 0' not in server.http.get("/metrics").text
        wait_until(is_whole_after_an_answer, "the weights to be read again", 30)
        wait_until(lambda: server.status()["warnings"] == [], "the warning to go", 10)
