"""What a request must pass before it reaches a model: its body, its origin and its key."""

import base64
import contextlib
import gzip
import http.client
import json
import zlib

import anthropic
import pytest
import zstandard

from harness import MODEL, NAME, QUESTION
from remote_mock import CHAT, ask, record, records, tagged

pytest_plugins = ["remote_mock"]

LIMIT = 32 * 2**20
PACKERS = {
    "identity": bytes,
    "gzip": lambda plain: gzip.compress(plain, 1),
    "deflate": zlib.compress,
    "zstd": lambda plain: zstandard.compress(plain[:9]) + zstandard.compress(plain[9:]),
}


@pytest.mark.parametrize("coding", PACKERS)
def test_a_body_may_be_compressed_and_chunked(front, mock, coding):
    packed = PACKERS[coding](json.dumps(ask(id=coding)).encode("utf-8-sig"))
    chunks = iter([packed[:5], packed[5:]])
    response = front.http.post(CHAT, content=chunks, headers={"Content-Encoding": coding})
    assert response.status_code == 200
    assert mock.seen[coding]["body"]["messages"] == QUESTION


def test_a_12_mb_inline_image(front, mock):
    url = "data:image/png;base64," + base64.b64encode(bytes(12 * 2**20)).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert front.http.post(CHAT, json=ask(id="image") | {"messages": messages}).status_code == 200
    assert mock.seen.pop("image")["body"]["messages"] == messages


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_the_limit_and_one_byte_past_it(front, coding):
    def post(size):
        body = PACKERS[coding](json.dumps(ask()).encode().ljust(size))
        return front.http.post(CHAT, content=body, headers={"Content-Encoding": coding})

    assert post(LIMIT).status_code == 200
    response = post(LIMIT + 1)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")
    assert str(LIMIT) in response.text


@pytest.mark.parametrize(
    ("path", "request_", "status", "words"),
    [
        (CHAT, {"content": b"{"}, 400, "not a JSON request"),
        (CHAT, {"content": b"[]"}, 400, "expected an object"),
        (CHAT, {"json": {"model": 7}}, 400, "model must be a name"),
        (CHAT, {"content": b"{}", "headers": {"Content-Encoding": "gzip"}}, 400, "is not what"),
        (CHAT, {"content": b"{}", "headers": {"Content-Encoding": "br"}}, 415, "gzip"),
        (CHAT, {"headers": {"Origin": "https://example.com"}}, 403, "allowed_origins"),
        (CHAT, {"headers": {"Host": "example.com"}}, 403, "allowed_hosts"),
        ("/tokenize", {"json": {}}, 400, "only VMs"),
        ("/control/vms/mock", {}, 403, "admin key"),
        ("/api/chat", {}, 404, "base URL"),
        ("/slots/0", {}, 404, "no route"),
        ("/tools", {}, 404, "no route"),
        ("/health", {}, 405, "does not take POST"),
    ],
)
def test_bad_requests_get_an_error_that_names_the_cause(front, path, request_, status, words):
    response = front.http.post(path, **request_)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("size", [2, 20 << 20])
@pytest.mark.parametrize(
    ("path", "headers", "status"), [("/nowhere", {}, 404), (CHAT, {"Forwarded": "for=a"}, 401)]
)
def test_a_refusal_before_the_body_arrives_and_says_that_the_connection_closes(
    front, size, path, headers, status
):
    # This client gives up if its upload fails, and reads nothing before that has ended.
    with contextlib.closing(
        http.client.HTTPConnection(front.url.removeprefix("http://"))
    ) as client:
        client.request("POST", path, b" " * size, headers)
        refusal = client.getresponse()
        assert (refusal.status, refusal.headers["Connection"]) == (status, "close")
        assert "error" in json.load(refusal)
        # A body that has been read leaves the connection open, whatever the answer is.
        client.request("POST", CHAT, iter([b"not JSON"]))
        refusal = client.getresponse()
        assert (refusal.status, refusal.headers["Connection"]) == (400, None)


def test_errors_on_anthropics_routes_have_its_shape(front):
    for request, kind in [
        ({"json": ask(model="nothing")}, "not_found_error"),
        ({"json": ask(status=500, says="oh")}, "api_error"),
        ({"headers": {"Host": "example.com"}}, "permission_error"),
    ]:
        body = front.http.post("/v1/messages", **request).json()
        assert (body["type"], body["error"]["type"]) == ("error", kind)


def test_a_page_from_an_allowed_origin(front):
    origin = {"Origin": "https://app.example", "Host": "llm.example:8080"}
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-next-year",
    }
    preflight = front.http.options(CHAT, headers=origin | asks)
    assert preflight.status_code == 204
    assert "x-stainless-next-year" in preflight.headers["Access-Control-Allow-Headers"]
    answers = [front.http.post(CHAT, json=body, headers=origin) for body in (ask(), [])]
    assert [answer.status_code for answer in answers] == [200, 400]
    for response in (preflight, *answers):
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"

    foreign = front.http.options(CHAT, headers=asks | {"Origin": "https://app.example.net"})
    assert (foreign.status_code, foreign.headers.get("Access-Control-Allow-Origin")) == (403, None)


def test_a_wrong_key_in_the_config_is_named_with_its_line(home):
    (home.path / "config.toml").write_text("listen = 0\n\nalowed_hosts = []\n")
    error = home.run("serve", status=1).stderr
    assert "config.toml, line 3: unknown key `alowed_hosts`" in error


def test_listening_beyond_loopback_takes_a_key(home):
    (home.path / "config.toml").write_text('listen = "0.0.0.0:0"')
    assert "nearmetal key add" in home.run("serve", status=1).stderr


def add_key(home, *arguments):
    return {"Authorization": f"Bearer {home.run('key', 'add', *arguments).stdout.strip()}"}


def test_keys_their_targets_and_their_limits(home, mock):
    def status(headers, model="mock"):
        return server.http.post(CHAT, json=ask(model=model), headers=headers).status_code

    def models(headers):
        return [row["id"] for row in server.http.get("/v1/models", headers=headers).json()["data"]]

    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    with home.serve("mock") as server:
        assert status({}) == 200
        admin, local = add_key(home, "boss", "--admin"), add_key(home, "local", "--target", MODEL)
        assert [status({}), status({"x-api-key": "wrong"}), status(admin)] == [401, 401, 200]
        assert server.http.get("/health").status_code == 200
        assert (status(local), models(local), models(admin)) == (403, [NAME], [NAME, "mock"])
        lists = [server.http.get("/control/vms", headers=key) for key in (admin, local)]
        assert [response.status_code for response in lists] == [200, 403]

        secret = admin["Authorization"].split()[1]
        claude = anthropic.Anthropic(base_url=server.url, api_key=secret, max_retries=0)
        assert claude.models.retrieve("mock").display_name == "mock"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            claude.with_options(api_key="none").models.list()
        assert refusal.value.body["type"] == "error"

        for name, *limit in [("rate", "--rate", "2/min"), ("tokens", "--tokens", "20/day")]:
            key = add_key(home, name, *limit) | tagged(name)
            assert [status(key), status(key)] == [200, 200]
            refused = server.http.post(CHAT, json=ask(), headers=key)
            assert (refused.status_code, int(refused.headers["Retry-After"]) > 1) == (429, True)
            assert ("x-should-retry" in refused.headers) == (name == "tokens")
            rows = [(row["client"], row["outcome"]) for row in records(home, name)]
            assert rows == [(name, "ok"), (name, "ok"), (name, "refused")]

    (home.path / "config.toml").write_text("allow_anonymous_loopback = true")
    with home.serve("mock") as server:
        assert status({"Authorization": "Bearer none"} | tagged("old")) == 200
        assert record(home, "old")["client"] == "anonymous"
        assert status({"X-Forwarded-For": "192.0.2.1"}) == 401
