"""A remote that is as slow or as faulty as a request asks, and a gateway in front of it.

Tests import it before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import contextlib
import json
import os
import select
import shutil
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from harness import QUESTION, ROOT, wait_until

KEY = "sk-of-the-remote"
CHAT = "/v1/chat/completions"


class Handler(BaseHTTPRequestHandler):
    """Follows the `script` in the request's body, and keeps what it got under the script's `id`."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = body.get("script", {})
        seen = {"path": self.path, "headers": self.headers, "body": body, "sent": []}
        self.server.seen[script.get("id")] = seen
        usage = {"prompt_tokens": 11, "completion_tokens": script.get("tokens", 3)}
        time.sleep(script.get("silence", 0))
        if body["model"] == "picky" and (unknown := {"max_tokens", "temperature"} & body.keys()):
            self.answer(400, json.dumps({"error": {"message": f"'{min(unknown)}' is unsupported"}}))
        elif "status" in script:
            self.answer(script["status"], script["says"])
        elif not body.get("stream"):
            message = {"role": "assistant", "content": "from afar"}
            self.answer(200, json.dumps({"choices": [{"message": message}], "usage": usage}))
        else:
            self.stream(body, script, usage, seen)

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", "a=b")
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, body, script, usage, seen):
        def send(data):
            self.wfile.write(f"data: {data}\r\n\r\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for number in range(usage["completion_tokens"]):
            seen["sent"].append(time.monotonic())
            send(json.dumps({"choices": [{"index": 0, "delta": {"content": f"{number} "}}]}))
            if select.select([self.connection], [], [], script.get("gap", 0))[0]:
                seen["hung_up"] = True
                return
        if script.get("dies"):
            return
        send(json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}))
        if body.get("stream_options", {}).get("include_usage"):
            send(json.dumps({"choices": [], "usage": usage}))
        send("[DONE]")


class Tunnel(Handler):
    """A proxy that is itself the remote at the other end of its tunnel, with the server's `tls`."""

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inside:
            Handler(inside, self.client_address, self.server)
        self.close_connection = True


def ask(stream=False, model="mock", **script):
    """The body of a chat request that the mock answers by `script`."""
    return {"model": model, "messages": QUESTION, "stream": stream, "script": script}


def tagged(tag):
    return {"X-Nearmetal-Tag": tag}


def records(home, tag):
    with contextlib.closing(sqlite3.connect(home.path / "ledger.sqlite")) as ledger:
        ledger.row_factory = sqlite3.Row
        rows = ledger.execute("SELECT * FROM requests WHERE tag = ? ORDER BY started", [tag])
        return [dict(row) for row in rows]


def record(home, tag):
    """The one request with that tag, once it is in the ledger."""
    (row,) = wait_until(lambda: records(home, tag), f"the record of {tag}", timeout=60)
    return row


def events(response):
    """The data of each event of a stream, as it comes."""
    return (line[6:] for line in response.iter_lines() if line.startswith("data: "))


@contextlib.contextmanager
def serve(handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.seen = {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def mock():
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def front(new_home, mock):
    """A gateway that was given the remote `mock`."""
    home = new_home()
    home.env["MOCK_KEY"] = KEY
    (home.path / "config.toml").write_text(
        'allowed_hosts = ["llm.example"]\nallowed_origins = ["https://app.example"]\n'
    )
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big", "--key-env", "MOCK_KEY")
    with home.serve("mock") as server:
        yield server


@pytest.fixture(scope="session")
def nginx(front, tmp_path_factory):
    """A client of nginx, which is in front of `front` with all its buffers and time limits."""
    folder = tmp_path_factory.mktemp("nginx")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "conf").write_text(f"""
        daemon off; master_process off; pid pid; events {{}}
        http {{
            access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
            server {{ listen unix:{folder}/socket; location / {{ proxy_pass {front.url}; }} }}
        }}
    """)
    program = shutil.which("nginx", path=f"{ROOT}/target/tools:{os.environ['PATH']}")
    assert program, "nginx is missing; `scripts/setup test` installs it"
    with subprocess.Popen([program, "-p", folder, "-c", "conf", "-e", "stderr"]) as process:
        try:
            wait_until((folder / "socket").exists, "nginx", timeout=30)
            transport = httpx.HTTPTransport(uds=str(folder / "socket"))
            yield httpx.Client(transport=transport, base_url="http://localhost", timeout=60)
        finally:
            process.terminate()


@pytest.fixture(scope="session", autouse=True)
def long_silence(request):
    """An answer that begins after 90 s. It is asked for first, so other tests fill the wait."""
    if not any("90_s_of_silence" in test.name for test in request.session.items):
        return None
    client, body = request.getfixturevalue("nginx"), ask(stream=True, silence=90)
    return ThreadPoolExecutor().submit(client.post, CHAT, json=body)
