"""VMs of one model that share an executor. Its own tests have the devices that lie to it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ggufs
from harness import MODEL, is_alive, wait_until

PROMPT = "Once upon a time, in a small village,"
PROCESS = ("--driver", "process", "--parallel", "2")
VMS = {
    "a": ["--ctx", "512"],
    "b": ["--ctx", "1024", "--system", "You speak like a pirate."],
    "c": ["--ctx", "768", "--", "--kv-unified"],
    "alone": ["--ctx", "512", "--executor", "private"],
}


def rows(home):
    return {row["name"]: row for row in home.json("ps")}


@pytest.fixture(scope="module")
def fleet(new_home):
    home = new_home()
    for name, settings in VMS.items():
        home.run("vm", "create", name, "--model", MODEL, *PROCESS, *settings)
    other = ggufs.write_decoder(home.path / "other.gguf", "qwen3")
    home.run("vm", "create", "other", "--model", other, *PROCESS, "--ctx", "512")
    with home.serve(*VMS, "other") as server:
        yield server


def test_each_vm_gives_in_shared_passes_what_it_gives_alone(fleet):
    def chat():
        messages = [{"role": "user", "content": "Where is the treasure?"}]
        body = {"model": "b", "messages": messages, "max_tokens": 24, "seed": 3, "logprobs": True}
        body |= {"ignore_eos": True, "cache_prompt": False}
        return fleet.http.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"]

    asks = [
        lambda: fleet.tokens(PROMPT, 24, model="a", cache_prompt=False),
        chat,
        lambda: fleet.tokens(PROMPT * 12, 12, model="c", cache_prompt=False, top_k=3),
    ]
    alone = [ask() for ask in asks]
    before = rows(fleet.home)
    assert [before[name]["device"]["graphs_shared"] for name in "abc"] == [0, 0, 0]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda ask: ask(), asks)) == alone
    after = rows(fleet.home)
    assert fleet.tokens(PROMPT, 24, model="alone", cache_prompt=False) == alone[0]

    def added(name, part, figure):
        return after[name][part][figure] - before[name][part][figure]

    assert all(added(name, "device", "graphs_shared") > 5 for name in "abc")
    assert all(after[name]["device"]["graphs_moved"] == 0 for name in "abc")
    assert added("a", "executor_process", "passes") < added("a", "executor_process", "steps")
    # Each also has its device's own work. A pass charged to each in full would double that.
    charged = sum(added(name, "device", "busy_ns") for name in "abc")
    assert 0.99 < charged / added("a", "executor_process", "busy_ns") < 1.25


def test_ps_says_who_shares_and_why_the_others_do_not(fleet):
    found = rows(fleet.home)
    assert {name: row["executor"] for name, row in found.items()} == {
        **dict.fromkeys(["a", "b", "c", "other"], "shared"),
        "alone": "private",
    }
    assert len({found[name]["executor_process"]["pid"] for name in "abc"}) == 1
    assert [found[name]["executor_process"]["vms"] for name in ("a", "other")] == [3, 1]
    assert found["alone"]["executor_process"] is None
    assert "alone: it computes privately, as --executor is private" in fleet.home.run("ps").stderr


def test_the_executor_is_jailed_and_has_no_ggml(fleet):
    process = Path(f"/proc/{fleet.status('a')['executor_process']['pid']}")
    status = (process / "status").read_text()
    assert "Seccomp:\t2" in status
    assert "NoNewPrivs:\t1" in status
    maps = (process / "maps").read_text()
    assert "/packs/" in maps
    assert "ggml" not in maps


@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGKILL])
def test_a_device_that_stalls_or_dies_in_mid_step_changes_no_other_text(fleet, blow):
    expected = fleet.tokens(PROMPT, 12, model="a", cache_prompt=False)
    with fleet.endless("b"):
        os.kill(fleet.status("b")["pids"][0], blow)
        try:
            assert fleet.tokens(PROMPT, 12, model="a", cache_prompt=False) == expected
        finally:
            fleet.home.run("stop", "b")


def test_the_vms_of_an_executor_that_dies_say_so_and_come_back(fleet):
    expected, before = fleet.tokens(PROMPT, 4, model="a"), rows(fleet.home)
    pid = before["a"]["executor_process"]["pid"]
    with fleet.endless("a") as lines:
        os.kill(pid, signal.SIGKILL)
        assert "executor ended" in "".join(lines) + fleet.cause()

    def are_back():
        now = [rows(fleet.home)[name] for name in "ac"]
        executors = {(row["executor_process"] or {}).get("pid", pid) for row in now}
        return {row["state"] for row in now} == {"running"} and pid not in executors and executors

    assert len(wait_until(are_back, "both VMs, of which one has no request")) == 1
    assert fleet.tokens(PROMPT, 4, model="a") == expected
    for name in ("alone", "other"):
        assert fleet.status(name)["pids"] == before[name]["pids"]


def test_an_executor_ends_with_its_last_vm(fleet):
    fleet.greedy("Hi", 1, model="b")
    pid = fleet.status("b")["executor_process"]["pid"]
    for name in "abc":
        assert is_alive(pid)
        fleet.home.run("stop", name)
    assert not is_alive(pid)
