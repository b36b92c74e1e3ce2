"""One client cannot stall, kill or read another, and each is told when the gateway ends."""

import contextlib
import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from clients import add_key, bearer
from harness import EXPONENTIAL_GRAMMAR, MODEL, NAME, QUESTION, goes_on, wait_until
from remote_mock import CHAT, ask, events, record, records, tagged

pytest_plugins = ["agent_vms", "remote_mock"]

ENDLESS = {"model": NAME, "prompt": [100] * 9, "ignore_eos": True}
EMPTY_TURNS = [{"role": role, "content": ""} for role in ("user", "assistant")]


def long_literal(length):
    """A grammar that takes 16 KB of memory for each character of `length`."""
    return f'root ::= "{"a" * length}"{{2000}}'


def nested(depth, schema):
    return schema if depth == 0 else {"items": nested(depth - 1, schema)}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logprobs": True, "top_logprobs": 49152}, "top_logprobs must be .* to 100"),
        ({"messages": [{"role": "user", "content": "word " * 200_000}]}, "context size"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "context size"),
        ({"messages": QUESTION * 10_001}, "messages must be a list of up to 10000"),
        ({"n": 129}, "n must be .* to 128"),
        ({"repeat_last_n": 2**31 - 1}, "repeat_last_n must be"),
        ({"stop": ["a"] * 257}, "stop must be a list of up to 256"),
        ({"json_schema": {"enum": list(range(1001))}}, "over 1000 alternatives"),
        ({"json_schema": {"anyOf": [{"type": "string"}] * 101}}, "over 1000 alternatives"),
        ({"grammar": "root ::= " + "[a-z]{0,1999}" * 3000}, "past 250000 repetitions"),
        ({"grammar": EXPONENTIAL_GRAMMAR.replace("a19 ::=", "a19 ::= a0 |")}, "has left recursion"),
        ({"grammar": f"root ::= [{'a' * 2048}]"}, "class of over 2048 bytes"),
        ({"samplers": ["infill"]}, "samplers cannot have infill"),
        ({"messages": EMPTY_TURNS * 4999 + QUESTION}, "context size"),
        ({"json_schema": nested(70, {})}, "over 64 levels"),
        ({"unknown": [0] * 2**20}, "over 1048576 JSON values"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_multiplies_a_guests_work_is_refused_before_it_gets_there(agents, fields, words):
    body = {"model": NAME, "messages": QUESTION} | fields
    response = agents.http.post(CHAT, json=body)
    assert response.status_code in (400, 413)
    assert re.search(words, response.json()["error"]["message"])
    (row,) = agents.home.json("requests", response.headers["X-Request-Id"])
    assert (row["outcome"], row["queue_ms"], row["device_seconds"]) == ("refused", None, None)


def test_a_request_has_one_id_in_its_answer_the_log_and_the_ledger(agents):
    made = agents.openai.responses.create(model=NAME, input="Hi", max_output_tokens=3)._request_id
    (row,) = agents.home.json("requests", made)
    times = [row[f"{part}_ms"] for part in ("queue", "start", "prompt", "decode")]
    assert 0 < min(times[2:]) < sum(times) <= row["duration_ms"]
    assert re.search(f' 200 ok /v1/responses id="{made}" .* output=3 ', agents.log.read_text())

    assert agents.anthropic.messages.create(model=NAME, messages=QUESTION, max_tokens=1)._request_id
    generate = {"name": "generate", "arguments": {"prompt": "Hi", "max_tokens": 1}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": generate}
    tool = agents.http.post(
        "/mcp", json=call, headers={"Accept": "application/json, text/event-stream"}
    )
    (row,) = agents.home.json("requests", tool.headers["X-Request-Id"])
    assert row["tag"] == "mcp:generate"

    for path in ("/health", "/nowhere"):
        answer = agents.http.get(path, headers={"X-Request-Id": "my own"})
        assert answer.headers["X-Request-Id"] == "my own"


@pytest.fixture(scope="module")
def shared(new_home, mock):
    """A gateway with few descriptors, a VM, a remote, and the headers of three keys."""
    home = new_home()
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    grants = {"a": [], "b": [], "admin": ["--admin"], "spent": ["--rate", "1/day"]}
    keys = {name: bearer(add_key(home, name, *grant)) for name, grant in grants.items()}
    settings = ("--driver", "process", "--parallel", "4")
    with home.serve(MODEL, *settings, wrapper=("prlimit", "--nofile=256")) as server:
        yield server, keys


def test_a_stored_response_is_only_for_its_key(shared):
    server, keys = shared
    body = {"input": "Hi", "max_output_tokens": 1}
    stored = server.http.post("/v1/responses", json=body, headers=keys["a"]).json()
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    for more in [{"previous_response_id": stored["id"]}, {"input": [reference, *QUESTION]}]:
        answers = [
            server.http.post("/v1/responses", json=body | more, headers=keys[it]) for it in "ab"
        ]
        assert [answer.status_code for answer in answers] == [200, 400]


def test_silent_connections_and_unfinished_uploads_keep_nobody_else_out(shared):
    server, keys = shared
    host, port = server.url.removeprefix("http://").split(":")

    def others_are_served():
        with httpx.Client(base_url=server.url, timeout=30, trust_env=False) as fresh:
            assert fresh.get("/health").status_code == 200
            assert fresh.post(CHAT, json=ask(), headers=keys["b"]).status_code == 200

    def connect():
        return sockets.enter_context(socket.create_connection((host, port)))

    head = f"POST {CHAT} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {32 << 20}\r\n"
    head = f"{head}Authorization: {keys['spent']['Authorization']}\r\n\r\n".encode()
    with contextlib.ExitStack() as sockets:
        for size in [(32 << 20) - 1] * 16 + [1] * 100:
            with contextlib.suppress(ConnectionError):
                connect().sendall(head + bytes(size))
        others_are_served()
        assert server.http.post(CHAT, json=ask(), headers=keys["spent"]).status_code == 429
        for _ in range(260):
            connect()
        others_are_served()


def test_a_crash_is_explained_only_to_an_admin_and_each_is_charged_what_ran(shared):
    server, keys = shared

    def send(key, stream):
        headers = keys[key] | tagged(f"crash {key} {stream}")
        return server.http.post(
            "/v1/completions", json=ENDLESS | {"stream": stream}, headers=headers
        )

    def graphs():
        return server.status()["device"]["graphs_run"]

    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(send, *it) for it in [("b", False), ("b", True), ("admin", False)]]
        wait_until(lambda: server.status()["active"] == 3, "three requests")
        since = server.status()["device_seconds"]
        wait_until(lambda: server.status()["device_seconds"] > since + 1.5, "some work")
        complaint = {"messages": QUESTION, "grammar": "a secret"}
        assert server.http.post(CHAT, json=complaint, headers=keys["a"]).status_code == 400
        pid = server.status()["pids"][-1]
        os.kill(pid, signal.SIGSTOP)
        ran = graphs()
        os.kill(pid, signal.SIGKILL)
        whole, streamed, admins = (answer.result().text for answer in answers)
    assert "SIGKILL" in admins
    for text in (whole, streamed):
        assert ("its VM has ended" in text, "SIGKILL" in text, "secret" in text) == (
            True,
            False,
            False,
        )
    for stream in (False, True):
        row = record(server.home, f"crash b {stream}")
        assert (row["outcome"], row["input_tokens"], "SIGKILL" in row["cause"]) == (
            "failed",
            9,
            True,
        )
        assert 0 < row["output_tokens"] < ran + 50


def test_a_grammar_that_takes_too_much_fails_its_own_request_and_no_other(agents):
    def send(grammar, **more):
        body = {"model": NAME, "prompt": "1, 2, 3,", "temperature": 0, "grammar": grammar}
        return agents.http.post("/completion", json=body | more)

    counting = {"grammar": 'root ::= (" " [0-9]+ ",")+ "."', "max_tokens": 60}
    alone, before = send(**counting).json()["content"], agents.status(NAME)["pids"]
    slow = 'root ::= . root "a" | . root "b" | . root "c"'
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(send, **counting)
        for answer in pool.map(send, [EXPONENTIAL_GRAMMAR, slow, long_literal(15_000)]):
            error = answer.json()["error"]
            assert (answer.status_code, error["code"]) == (400, "grammar_too_complex")
            assert "over 5 s or 64 MiB at one step" in error["message"]
        assert neighbour.result().json()["content"] == alone
    assert "a mistake of syntax" in send("root = 1").json()["error"]["message"]
    # The watchdog sees progress, even if the grammar fails before any graph has run.
    first, second = (
        (send(long_literal(15_000)), agents.status(NAME)["device"])[1] for _ in range(2)
    )
    assert (first["graphs_run"], first["requests"] + 1) == (
        second["graphs_run"],
        second["requests"],
    )
    assert agents.status(NAME)["pids"] == before


def test_a_grammar_that_rejects_the_start_of_the_answer_is_not_leaked(agents):
    body = {"model": "gemma", "messages": QUESTION, "grammar_type": "tool_calls"}

    def resident_after(requests):
        for _ in range(requests):
            answer = agents.http.post(CHAT, json=body | {"grammar": long_literal(1000)})
            assert "does not allow the words" in answer.json()["error"]["message"]
        server = agents.status("gemma")["pids"][1]
        pages = Path(f"/proc/{server}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE")

    before = resident_after(3)
    assert resident_after(12) < before + 6 * 16 * 10**6


def test_a_vm_fails_under_a_keys_grammar_only_once_and_a_waiting_request_is_answered(home):
    a, b = (bearer(add_key(home, name)) for name in "ab")
    endless = {"prompt": "Hi", "grammar": 'root ::= "a" root', "stream": True}
    plain = {"prompt": "Hi", "max_tokens": 1, "grammar": 'root ::= "a"'}
    with (
        home.serve(MODEL, "--driver", "process", "--parallel", "1") as server,
        server.http.stream("POST", "/completion", json=endless, headers=a) as stream,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(server.http.post, "/completion", json=plain, headers=b)
        wait_until(lambda: server.status()["queued"], "the other key's request")
        os.kill(server.status()["pids"][1], signal.SIGKILL)
        assert b"vm_failed" in stream.read()
        assert waiting.result().json()["content"] == "a"
        again = server.http.post("/completion", json=endless, headers=a)
        assert (again.status_code, again.json()["error"]["code"]) == (429, "grammar_failed")
        assert server.http.post("/completion", json=plain | {"grammar": ""}, headers=a).is_success


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Forwarded-Host", "Via"])
def test_a_forwarded_request_needs_a_key_even_while_there_is_none(front, header):
    assert front.http.post(CHAT, json=ask(), headers={header: "for=192.0.2.1"}).status_code == 401


def test_with_a_delay_sigterm_refuses_no_request_and_has_clients_reconnect(home):
    (home.path / "config.toml").write_text('shutdown_delay = "1s"')
    with home.serve(MODEL, "--driver", "process") as server:
        assert "connection" not in server.complete("Hi", 1).headers
        with server.endless(NAME) as lines:
            server.process.terminate()
            wait_until(lambda: server.http.get("/health/ready").status_code == 503, "the delay")
            # The stream keeps it taking requests past the delay.
            end = time.monotonic() + 2.5
            while time.monotonic() < end:
                answer = server.complete("Hi", 1)
                assert (answer.status_code, answer.headers["connection"]) == (200, "close")
            assert server.http.get("/health/live").status_code == 200
            assert goes_on(lines, 5)
        assert server.process.wait(15) == 0


def test_a_gateway_is_not_ready_while_its_vm_comes_back_from_a_crash(home):
    def statuses():
        routes = ("/health/ready", "/health", "/health/live")
        return [server.http.get(route).status_code for route in routes]

    with home.serve(MODEL, "--driver", "process") as server:
        assert statuses() == [200, 200, 200]
        os.kill(server.status()["pids"][0], signal.SIGKILL)
        wait_until(lambda: statuses() == [503, 200, 200], "the crash to show", 10)
        wait_until(lambda: statuses() == [200, 200, 200], "the restart")


def test_sigterm_lets_requests_finish_and_then_fails_the_rest_clearly(home, mock):
    (home.path / "config.toml").write_text('shutdown_grace = "3s"')
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")

    def send(tag, route, body):
        return pool.submit(server.http.post, route, json=body, headers=tagged(tag))

    with home.serve(MODEL, "--parallel", "1") as server, ThreadPoolExecutor() as pool:
        running = send("cut", "/v1/completions", ENDLESS | {"stream": True})
        wait_until(lambda: server.status()["active"], "the stream")
        queued = send("cut", "/v1/messages", {"messages": QUESTION})
        wait_until(lambda: server.status()["queued"], "the queue")
        short = send("short", CHAT, ask(stream=True, id="short", gap=0.3))
        wait_until(lambda: "short" in mock.seen, "the remote")
        server.process.terminate()
        wait_until(lambda: server.http.get("/health").status_code == 503, "the drain")
        late = send("cut", CHAT, ask())

        assert list(events(short.result()))[-1] == "[DONE]"
        *tokens, last = map(json.loads, events(running.result()))
        assert last["error"]["code"] == late.result().json()["error"]["code"] == "shutting_down"
        assert (queued.result().status_code, "shutting down" in queued.result().text) == (503, True)
        assert server.process.wait(30) == 0
    assert record(home, "short")["outcome"] == "ok"
    rows = records(home, "cut")
    assert [(row["outcome"], row["status"]) for row in rows] == [("failed", 503)] * 3
    assert [row["input_tokens"] for row in rows] == [9, 0, 0]
    assert rows[0]["output_tokens"] >= len(tokens) > 0
