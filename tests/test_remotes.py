"""Remotes, and what the gateway does with slow and faulty answers."""

import json
import os
import signal
import socket
import ssl
import subprocess
import time

import anthropic
import openai
import pytest

from harness import NAME, QUESTION, wait_until
from remote_mock import CHAT, KEY, Tunnel, ask, events, record, records, serve, tagged
from test_mcp import anyio_backend, over_http  # noqa: F401

pytest_plugins = ["remote_mock"]


def test_add_ls_and_rm(home):
    add = ("remote", "add", "Cloud", "--url", "https://a.example/v1/", "--model", "big")
    assert "NO_SUCH_KEY is not set" in home.run(*add, "--key-env", "NO_SUCH_KEY").stderr
    assert home.json("remote", "ls") == [
        {"name": "Cloud", "url": "https://a.example/v1", "model": "big", "key_env": "NO_SUCH_KEY"}
    ]
    assert "already" in home.run(*add, status=1).stderr
    error = home.run(*add, "--key-env", "sk-secret", status=2).stderr
    assert ("not the key" in error, "sk-secret" in error) == (True, False)

    (home.path / "config.toml").write_text("fallback.m = 'cloud'")
    assert "fallback of m" in home.run("remote", "rm", "cloud", status=1).stderr
    (home.path / "config.toml").unlink()
    home.run("remote", "rm", "cloud")
    assert home.json("remote", "ls") == []
    assert "no remote" in home.run("remote", "rm", "cloud", status=1).stderr


def test_a_remote_gets_its_own_key_and_model_and_is_in_the_ledger(front, mock):
    headers = tagged("whole é".encode()) | {"Authorization": "Bearer mine", "Cookie": "a=b"}
    body = ask(id="whole", model=None) | {"tools": [{"type": "function"}]}
    response = front.http.post(CHAT, json=body, headers=headers)
    assert response.json()["choices"][0]["message"]["content"] == "from afar"
    assert response.headers["X-Nearmetal-Answered-By"] == "mock"
    assert "Set-Cookie" not in response.headers

    seen = mock.seen["whole"]
    assert (seen["path"], seen["body"]) == (CHAT, body | {"model": "big"})
    assert (seen["headers"]["Authorization"], seen["headers"]["Cookie"]) == (f"Bearer {KEY}", None)
    # It is there by the time that the client has its answer.
    (row,) = records(front.home, "whole é")
    expected = {"client": "anonymous", "vm": "mock", "remote": 1, "model": "big", "outcome": "ok"}
    expected |= {"input_tokens": 11, "output_tokens": 3, "device_seconds": None}
    assert row.items() >= expected.items()
    assert [model.id for model in front.openai.models.list()] == [NAME, "mock"]


def test_run_asks_a_remote_with_no_gateway_running(home, mock):
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    assert home.run("run", "mock", "Hi").stdout == "0 1 2 \n"
    assert record(home, "").items() >= {"client": "owner", "output_tokens": 3}.items()


@pytest.mark.parametrize("asked", [False, True])
def test_a_stream_is_counted_and_has_usage_only_if_that_was_asked_for(front, asked):
    body = ask(stream=True, tokens=4) | (
        {"stream_options": {"include_usage": True}} if asked else {}
    )
    *chunks, last = events(front.http.post(CHAT, json=body, headers=tagged(f"usage {asked}")))
    assert (last, len(chunks), "usage" in json.loads(chunks[-1])) == ("[DONE]", 5 + asked, asked)
    row = record(front.home, f"usage {asked}")
    assert (row["input_tokens"], row["output_tokens"]) == (11, 4)


def test_each_event_passes_nginx_at_once(nginx, mock):
    with nginx.stream("POST", CHAT, json=ask(stream=True, id="paced", tokens=5, gap=0.3)) as stream:
        arrivals = [time.monotonic() for data in events(stream) if "content" in data]
    sent = mock.seen["paced"]["sent"]
    assert len(arrivals) == len(sent) == 5
    assert all(arrival < next_sent for arrival, next_sent in zip(arrivals, sent[1:], strict=False))


@pytest.mark.parametrize(
    ("status", "says", "ours", "words"),
    [
        (400, '{"error": {"message": "too \\u001b[1mlong"}}', 400, "too long"),
        (429, "slow down", 429, "slow down"),
        (401, '{"error": {"message": "sk-of-the-r is wrong"}}', 502, "check the key in MOCK_KEY"),
        (302, "", 502, "status 302"),
        (200, "<html>", 502, "not JSON"),
    ],
)
def test_a_refused_stream_gets_a_status_and_a_message(front, status, says, ours, words):
    body = ask(stream=True, status=status, says=says)
    response = front.http.post(CHAT, json=body, headers=tagged(f"status {status}"))
    assert response.status_code == ours
    assert words in response.json()["error"]["message"]
    assert "sk-of" not in response.text
    assert status != 429 or response.headers["Retry-After"] == "7"
    outcome = "failed" if ours == 502 else "refused"
    assert record(front.home, f"status {status}")["outcome"] == outcome


def test_a_stream_that_dies_raises_in_each_apis_client(front):
    more = {"stream": True, "extra_body": {"script": {"dies": True}}, "model": "mock"}
    more["extra_headers"] = tagged("dies")
    claude = anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0)
    for stream in (
        front.openai.chat.completions.create(messages=QUESTION, **more),
        front.openai.responses.create(input="Hi", **more),
        claude.messages.create(messages=QUESTION, max_tokens=9, **more),
    ):
        with pytest.raises((openai.APIError, anthropic.APIError), match="ended before its answer"):
            list(stream)
    rows = records(front.home, "dies")
    assert [(row["outcome"], row["output_tokens"]) for row in rows] == [("failed", 3)] * 3


def test_anthropics_betas_reach_a_remote_and_codex_learns_why_a_stream_died(front, mock):
    body = ask(stream=True, id="betas", dies=True)
    front.http.post("/v1/messages", json=body, headers={"anthropic-beta": "a,b"})
    assert mock.seen["betas"]["headers"]["anthropic-beta"] == "a,b"
    last = json.loads(front.http.post("/v1/responses", json=body).text.rpartition("data: ")[2])
    assert last["type"] == "response.failed"
    assert "ended before its answer" in last["response"]["error"]["message"]


def test_a_remote_that_is_down_or_lacks_its_key(front):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for key, words in [((), "refused"), (("--key-env", "NO_SUCH_KEY"), "NO_SUCH_KEY holds no")]:
            front.home.run("remote", "add", "down", "--url", url, "--model", "m", *key)
            response = front.http.post(CHAT, json=ask(model="down"))
            front.home.run("remote", "rm", "down")
            assert (response.status_code, words in response.text) == (502, True)


def test_a_client_that_leaves_after_5_of_100_tokens(front, mock):
    body = ask(stream=True, id="leaves", tokens=100, gap=0.2)
    with front.http.stream("POST", CHAT, json=body, headers=tagged("leaves")) as stream:
        assert len(list(zip(range(5), events(stream), strict=False))) == 5
    seen, row = mock.seen["leaves"], record(front.home, "leaves")
    wait_until(lambda: seen.get("hung_up"), "the remote to be left", timeout=10)
    assert row["outcome"] == "cancelled"
    assert 5 <= row["output_tokens"] <= len(seen["sent"]) < 10


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_ledger_outlives_the_gateway(home, mock, how):
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    with home.serve("mock") as server:
        slow = ask(stream=True, tokens=100, gap=1)
        with server.http.stream("POST", CHAT, json=slow, headers=tagged("cut")):
            for stream in (False, True):
                server.http.post(CHAT, json=ask(stream), headers=tagged("done"))
            server.process.send_signal(how)
            if how == signal.SIGTERM:
                wait_until(lambda: "to finish" in server.log.read_text(), "the grace time")
                server.process.send_signal(how)
            server.process.wait(15)
    assert [row["outcome"] for row in records(home, "done")] == ["ok", "ok"]
    assert [row["outcome"] for row in records(home, "cut")] == ["failed"] * (how == signal.SIGTERM)


def test_90_s_of_silence_time_nothing_out(long_silence):
    response = long_silence.result()
    assert (response.status_code, response.text.startswith(": waiting")) == (200, True)
    assert list(events(response))[-1] == "[DONE]"


@pytest.mark.anyio
async def test_eval_and_the_tools_adapt_to_a_remote_that_refuses_their_settings(home, mock):
    home.run("remote", "add", "picky", "--url", mock.url, "--model", "picky")
    cases = home.path / "cases.jsonl"
    cases.write_text('{"prompt": "Count.", "contains": "0 1 2"}')
    home.run("eval", cases, "picky", "--max-tokens", "9")
    assert mock.seen[None]["body"]["max_completion_tokens"] == 9

    with home.serve("picky") as server:
        async with over_http(server) as client:
            assert (await client.call_tool("generate", {"prompt": "Hi"})).content[
                0
            ].text == "0 1 2 "
            # A temperature that the caller has chosen is not given up in silence.
            warm = await client.call_tool("generate", {"prompt": "Hi", "temperature": 1})
            assert (warm.is_error, "temperature" in warm.content[0].text) == (True, True)


def test_a_remote_is_reached_through_https_proxy_but_plain_text_is_not(home, mock, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=remote"
    make += " -addext subjectAltName=DNS:remote.invalid -addext basicConstraints=CA:FALSE"
    subprocess.run(["openssl", *make.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    home.run("remote", "add", "far", "--url", "https://remote.invalid/v1", "--model", "big")
    home.run("remote", "add", "near", "--url", mock.url, "--model", "big")
    with serve(Tunnel) as proxy:
        proxy.tls, proxy.tunnels = tls, []
        env = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        env |= {"HTTPS_PROXY": proxy.url.removesuffix("/v1"), "SSL_CERT_FILE": str(certificate)}
        assert home.run("run", "near", "Hi", env=env).stdout == "0 1 2 \n"
        assert (proxy.tunnels, proxy.seen) == ([], {})
        assert home.run("run", "far", "Hi", env=env).stdout == "0 1 2 \n"
        assert proxy.tunnels == ["remote.invalid:443"]
