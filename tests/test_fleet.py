"""When VMs start and stop, and how requests wait for them."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import MODEL, goes_on, is_alive, wait_until
from remote_mock import CHAT, ask, record, records, tagged

pytest_plugins = ["remote_mock"]

# A VM would add only its boot to what is tested here.
QUICK = ("--driver", "process", "--ctx", "2048")


def configure(home, text):
    (home.path / "config.toml").write_text(text)


def rows(home):
    return {row["name"]: row for row in home.json("ps")}


@pytest.fixture
def own_store(home, model_file):
    """A home with two models of its own, `a` and `b`."""
    (home.path / "models").unlink()
    for name in "ab":
        # With the same bytes, the two would share their weights.
        path = home.path / f"{name}.gguf"
        path.write_bytes(model_file.read_bytes() + name.encode())
        home.run("pull", path)
    return home


def test_memory_limit_holds_for_all_the_clones_of_a_command(home, tmp_path):
    configure(home, "memory_limit = '1MB'")
    error = home.run("run", MODEL, "Hi", *QUICK, status=1).stderr
    megabytes = int(re.search(r"needs (\d+) MB.*memory_limit", error)[1])
    configure(home, f"memory_limit = '{megabytes + 1}MB'")

    cases = tmp_path / "cases.jsonl"
    cases.write_text('{"prompt": "Hi", "regex": ".", "max_tokens": 2}\n' * 4)
    done = home.run("eval", cases, MODEL, "--max-parallel", "4", "--json", *QUICK)
    (report,) = json.loads(done.stdout)
    assert (report["parallel"], report["passed"]) == (1, 4)
    assert "clones run 1 at a time, not 4" in done.stderr
    # Each side fits alone, and the second to be up does not.
    error = home.run("bench", MODEL, *QUICK, status=1).stderr
    assert re.search(r"other VMs hold [1-9].*memory_limit", error)


def test_room_for_one_model_and_requests_for_two(own_store):
    def ask_in_turn(number):
        time.sleep(0.03 * number)
        response = server.complete("Hi", 2, model="ab"[number % 2])
        return response.status_code, response.json().get("model")

    home = own_store
    configure(home, "memory_limit = '1MB'")
    error = home.run("serve", "a", "--listen", "0", *QUICK, status=1).stderr
    megabytes = int(re.search(r"a needs (\d+) MB.*memory_limit", error)[1])
    configure(home, f"memory_limit = '{megabytes * 1.5}MB'")
    assert (
        "b did not start" in home.run("serve", "a", "b", "--listen", "0", *QUICK, status=1).stderr
    )

    with home.serve(*QUICK) as server, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask_in_turn, range(8))) == [(200, "a"), (200, "b")] * 4

        # The one that is in use keeps its memory until its request is over.
        with server.endless("a") as lines:
            waiting = pool.submit(server.complete, "Hi", 1, model="b")
            wait_until(lambda: "b needs its memory" in home.run("logs", "a").stdout, "b to ask")
            assert goes_on(lines, 20)
            assert (rows(home)["a"]["active"], rows(home)["b"]["pids"]) == (1, [])
        assert waiting.result().status_code == 200
        assert list(rows(home)) == ["b"]


def test_an_idle_vm_stops_and_a_request_at_the_deadline_is_answered(home):
    with home.serve(*QUICK, "--idle", "1s") as server:
        # The deadline is kept to within half a second.
        for pause in (0, 1, 1.25, 1.5):
            time.sleep(pause)
            server.greedy("Hi", 1, model=MODEL)
        pids = server.status()["pids"]
        wait_until(lambda: home.json("ps") == [], "the VM to stop", timeout=30)
        assert not any(map(is_alive, pids))
        assert "idle for 1 s" in home.run("logs", MODEL).stdout


def test_a_start_outlasts_its_caller_and_a_failed_one_is_tried_again(own_store):
    home, path = own_store, own_store.path / "b.gguf"
    with home.serve(*QUICK) as server:
        body, patience = {"model": "a", "prompt": "Hi"}, httpx.Timeout(30, read=0.1)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=body, timeout=patience, headers=tagged("left"))
        wait_until(lambda: server.status()["state"] == "running", "the start to go on")
        row = record(home, "left")
        assert (row["outcome"], row["output_tokens"]) == ("cancelled", 0)

        good = path.read_bytes()
        path.write_bytes(good.replace(b"llama", b"alpac", 40))
        home.run("pull", path)
        failed = server.complete("Hi", 1, model="b")
        assert (failed.status_code, "architecture" in failed.text) == (502, False)
        assert "unknown model architecture" in server.cause()
        assert rows(home)["b"]["state"] == "failed"
        path.write_bytes(good)
        home.run("pull", path)
        server.greedy("Hi", 1, model="b")


def test_a_crashed_vm_comes_back_by_itself_each_time_later(home):
    def crash():
        pid, killed = server.status()["pids"][0], time.monotonic()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: server.status()["pids"][:1] not in ([], [pid]), "a new VM")
        pause = time.monotonic() - killed
        wait_until(lambda: server.status()["state"] == "running", "it to serve")
        return pause

    with home.serve(MODEL, *QUICK, "--parallel", "1") as server, ThreadPoolExecutor() as pool:
        assert crash() >= 1
        assert "again, after: the device ended" in server.logs()
        # One that was only waiting when the VM crashed is answered by the next.
        stream, waiting = server.endless_stream(), pool.submit(server.greedy, "Hi", 1)
        wait_until(lambda: server.status()["queued"] == 1, "the request to wait")
        assert crash() >= 2
        waiting.result()
        stream.close()


def test_a_full_queue_refuses_or_falls_back_where_the_user_says_so(own_store, mock):
    def chat(model, tag, **more):
        body = ask(model=model) | {"max_tokens": 1}
        return server.http.post(CHAT, json=body, headers=tagged(tag) | more)

    def endless(model):
        body = ask(stream=True, model=model) | {"ignore_eos": True}
        return server.http.stream("POST", CHAT, json=body)

    home = own_store
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    configure(home, "max_queue = 1\nallow_anonymous_loopback = true\n[fallback]\nb = 'mock'")
    only_b = home.run("key", "add", "local", "--target", "b").stdout.strip()
    settings = [*QUICK, "--threads", "1", "--parallel", "1"]
    with home.serve("a", "b", *settings) as server, ThreadPoolExecutor(4) as pool:
        with endless("a"), endless("b"):
            waiting = [pool.submit(chat, model, "waits") for model in "ab"]
            # Each key has a queue of its own.
            local = {"Authorization": f"Bearer {only_b}"}
            waiting += [pool.submit(chat, "b", "waits", **local) for _ in range(2)]
            wait_until(lambda: [row["queued"] for row in home.json("ps")] == [1, 3], "full queues")
            refused = chat("a", "refused")
            assert (refused.status_code, int(refused.headers["Retry-After"]) > 0) == (429, True)
            assert chat("b", "kept local", **local).status_code == 429
            assert chat("b", "fell back").headers["X-Nearmetal-Answered-By"] == "mock"
        assert [answer.result().json()["model"] for answer in waiting] == list("abbb")
    assert record(home, "refused")["outcome"] == "refused"
    assert record(home, "fell back").items() >= {"target": "b", "vm": "mock", "remote": 1}.items()


def test_requests_at_once_share_the_devices_time_and_keep_their_own_counts(home):
    def begin(tag, words):
        body = {"prompt": [100] * words, "ignore_eos": True, "stream": True}
        request = server.http.build_request("POST", "/completion", json=body, headers=tagged(tag))
        stream = server.http.send(request, stream=True)
        lines = stream.iter_lines()
        next(lines)
        return stream, lines

    with home.serve(MODEL, *QUICK, "--parallel", "3") as server:
        before = server.status()["device_seconds"]
        streams = [begin("shared", words) for words in (10, 20, 30)]
        for closed, number in enumerate((1, 2, 0)):
            streams[number][0].close()
            wait_until(lambda closed=closed: records(home, "shared")[closed:], "its record")
        spent = server.status()["device_seconds"] - before
    shared = records(home, "shared")
    assert [row["input_tokens"] for row in shared] == [10, 20, 30]
    assert all(row["device_seconds"] > 0 for row in shared)
    assert sum(row["device_seconds"] for row in shared) == pytest.approx(spent, abs=1e-3)
