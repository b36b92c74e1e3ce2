"""Drives nearmetal as a user would: through its command line and its HTTP port."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target/release/nearmetal"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = f"{MODEL}:Q4_K_M"
# For comparisons with native, whose kernels these are.
ENGINE = ("--kernels", "engine")
# Settings that only a start can find fault with.
CANNOT_START = ("--device-memory", "1MiB")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# After its first character this has half a million parses, which no limit on its size can tell.
EXPONENTIAL_GRAMMAR = "\n".join(
    ['root ::= "a" a0 "z"', *(f"a{i} ::= a{i + 1} a{i + 1}" for i in range(19)), 'a19 ::= ""']
)


def wait_until(condition, what, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def is_alive(pid):
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    # Its first thread may be a zombie while the others still hold its sockets open.
    return not re.search(r"^State:\t[ZX].*^Threads:\t[01]$", status, re.MULTILINE | re.DOTALL)


def goes_on(lines, count):
    """Whether a stream has `count` more lines and no error. A model may write that word too."""
    return all('"error":' not in next(lines) for _ in range(count))


def pinned_engine():
    """The folder of the pinned engine, in the user's own cache."""
    return Path(subprocess.check_output([BINARY, "internal", "engine"], text=True).strip())


def share_builds(cache):
    """Shares what is slow to make with the user's cache, and leaves nothing else in that."""
    for name in ("engines", "kernels", "sources", "work"):
        shared = pinned_engine().parent.parent / name
        shared.mkdir(exist_ok=True)
        (cache / name).symlink_to(shared)
    return cache


class Home:
    def __init__(self, path, cache, binary=BINARY):
        self.binary = binary
        self.path = path
        self.cache = cache
        self.env = os.environ | {"NEARMETAL_HOME": str(path), "NEARMETAL_CACHE": str(cache)}

    def run(self, *args, status=0, env=None, stdin=b"", timeout=300):
        """Runs a command to its end. The result's stdout and stderr are text."""
        done = subprocess.run(
            [self.binary, *args],
            env=self.env | (env or {}),
            input=stdin,
            capture_output=True,
            timeout=timeout,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stderr
        return done

    def copy_models(self, path):
        """A new home at `path` with this one's models, into which a test may pull more."""
        shutil.copytree(self.path / "models", path / "models", copy_function=os.link)
        return Home(path, self.cache)

    def json(self, *args):
        return json.loads(self.run(*args, "--json").stdout)

    @contextlib.contextmanager
    def serve(self, *args, wrapper=()):
        with tempfile.NamedTemporaryFile("w+") as log:
            command = [*wrapper, self.binary, "serve", "--listen", "127.0.0.1:0", *args]
            process = subprocess.Popen(command, env=self.env, stderr=log)
            try:
                yield Server(self, process, Path(log.name))
            finally:
                process.terminate()
                process.wait(timeout=30)


class Server:
    def __init__(self, home, process, log):
        self.home = home
        self.process = process
        self.log = log

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving on (http://\S+)/v1 ", log.read_text())

        self.url = wait_until(address, "the gateway")[1]
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def status(self, name=None):
        """The row of `ps` for the VM `name`, or the only row."""
        (row,) = (row for row in self.home.json("ps") if name in (None, row["name"]))
        return row

    def cause(self):
        """Why the latest request that failed has, in the words that only an admin gets."""
        return self.home.json("requests", "--failed", "--limit", "1")[0]["cause"]

    def logs(self):
        return self.home.run("logs", self.status()["name"]).stdout

    def complete(self, prompt, tokens, **more):
        """Asks for exactly that many greedy tokens, and returns the HTTP response."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | more)

    def greedy(self, prompt, tokens, **more):
        answer = self.complete(prompt, tokens, **more).json()
        assert answer.get("usage", {}).get("completion_tokens") == tokens, answer
        return answer["choices"][0]["text"]

    def tokens(self, prompt, count, **more):
        """That many greedy tokens, each with its log-probability."""
        answer = self.complete(prompt, count, logprobs=1, **more).json()
        tokens = answer["choices"][0]["logprobs"]["content"]
        assert len(tokens) == count
        return [(token["id"], token["logprob"]) for token in tokens]

    def processes(self):
        """The ids of the VM's processes, and of its executor."""
        row = self.status()
        return row["pids"] + [it["pid"] for it in [row["executor_process"]] if it]

    def endless_stream(self):
        """A stream that has begun, and that lasts longer than any test."""
        stream = self.openai.chat.completions.create(
            model=NAME, messages=QUESTION, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        return stream

    @contextlib.contextmanager
    def endless(self, model):
        """The lines of a stream that has begun, and that lasts until it is left."""
        body = {"model": model, "prompt": "Hi", "ignore_eos": True, "stream": True}
        with self.http.stream("POST", "/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            next(lines)
            yield lines

    @contextlib.contextmanager
    def meanwhile(self, body, headers=None):
        """Sends a completion request, and hangs up without reading the answer."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request("POST", "/v1/completions", json.dumps(body), headers or {})
            yield
