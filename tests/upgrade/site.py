"""A home as its owner would have filled it, and what it holds."""

import contextlib
import csv
import io
import shutil
import sqlite3
from dataclasses import dataclass
from pathlib import Path

import ggufs
from agent_vms import template
from clients import add_key, bearer
from harness import MODEL, NAME, QUESTION, wait_until

CONFIG = """
allowed_hosts = ["llm.example.com"]
allowed_origins = ["https://app.example.com"]
max_queue = 8
memory_limit = "24GB"
snapshot_budget = "5GB"

[fallback]
local = "cloud"
"""
REMOTE_KEY = "sk-of-the-remote"
STORY = "The lighthouse keeper had not seen a ship for forty days, so when a sail rose in the west"
PRICES = ("--input-price", "1/1k", "--output-price", "2/1k", "--local-cost", "10")
# A named VM and a plain model.
SUSPENDED = ("own", "local")


@dataclass
class Site:
    """What the owner knows besides the home."""

    files: Path
    remote: object
    keys: dict


def fill(home, files, remote):
    """Stores models, keys, a remote and named VMs. The owner's own models go in `files`."""
    home.run("pull", MODEL, timeout=900)
    # Each has weights of its own, so that none can stand in for another.
    for name, tag in (("local", "Q8_0"), ("own", "Q4_0")):
        home.run("pull", f"{MODEL}:{tag}", timeout=900)
        shutil.copy(home.json("show", f"{MODEL}:{tag}")["path"], files / f"{name}.gguf")
        home.run("rm", f"{MODEL}:{tag}")
    ggufs.write_bert(files / "embedder.gguf")
    ggufs.write_bert(files / "reranker.gguf", pooling=None, classifier=True)
    for name in ("local", "embedder", "reranker"):
        home.run("pull", files / f"{name}.gguf")

    home.run("remote", "add", "cloud", "--url", remote.url, "--model", "big", "--key-env", "CLOUD")
    (home.path / "config.toml").write_text(CONFIG)
    create = ("vm", "create")
    home.run(
        *create, "prod", "--model", MODEL, "--ctx", "2k", "--shares", "3", "--fallback", "cloud"
    )
    home.run(*create, "own", "--model", files / "own.gguf", "--idle", "1s")
    tools = template("Qwen-Qwen2.5-7B-Instruct")
    home.run(*create, "agent", "--model", MODEL, "--driver", "process", "--autostart", "--", *tools)

    limits = ("--target", "prod", "--rate", "60/min", "--tokens", "1M/day")
    options = {"admin": ["--admin"], "n8n": limits, "spent": ["--tokens", "1/month"], "revoked": []}
    keys = {name: add_key(home, name, *flags) for name, flags in options.items()}
    home.run("key", "rm", "revoked")
    return Site(files, remote, keys)


@contextlib.contextmanager
def gateway(home, key, *settings):
    with home.serve(*settings) as server:
        server.http.headers.update(bearer(key))
        wait_until(lambda: server.http.get("/health").is_success, "the gateway's VMs")
        yield server


def story(server, target, is_cached):
    """The greedy text that follows the story, and the tokens of that which came from the cache."""
    response = server.complete(STORY, 32, model=target, cache_prompt=is_cached)
    assert response.is_success, f"{target} answers {response.status_code}: {response.text}"
    answer = response.json()
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return {"text": answer["choices"][0]["text"], "cached_tokens": cached}


def warm_up(home, site):
    """Leaves a snapshot with memory, a clone of it, suspended VMs and rows in the ledger."""
    with gateway(home, site.keys["admin"], "--idle", "1s") as server:
        story(server, "prod", is_cached=True)
        home.run("vm", "snapshot", "prod", "warm")
        home.run("vm", "clone", "prod@warm", "twin")
        texts = {"warm": story(server, "twin", is_cached=True)}
        assert texts["warm"]["cached_tokens"] > 0, "the snapshot holds no prompt"
        for target in ("prod", "twin", *SUSPENDED):
            texts[target] = story(server, target, is_cached=False)
        for client, model in (("n8n", "prod"), ("spent", "cloud"), ("n8n", "twin")):
            body = {"model": model, "messages": QUESTION, "max_tokens": 4}
            headers = bearer(site.keys[client]) | {"X-Nearmetal-Tag": "nightly"}
            server.http.post("/v1/chat/completions", json=body, headers=headers)
        for target in SUSPENDED:
            is_asleep = lambda name=target: server.status(name)["state"] == "suspended"  # noqa: E731
            wait_until(is_asleep, f"{target} to be suspended")
    return texts


def holdings(home):
    """The reports on the home, by their commands. Their values must outlast an upgrade."""
    commands = [("ls",), ("key", "ls"), ("remote", "ls"), ("vm", "ls")]
    commands += [("show", model) for model in (NAME, "local", "embedder", "reranker")]
    for vm in ("prod", "twin", "own", "agent"):
        commands += [("vm", "show", vm), ("vm", "snapshots", vm)]
    every_group = ("usage", "--by", "client,tag,vm,model,day,target,route,outcome")
    commands += [("usage",), ("usage", "--total"), every_group, ("usage", *PRICES)]
    reports = {" ".join(command): home.json(*command) for command in commands}
    table = home.run("usage", "--csv", *PRICES).stdout
    return reports | {"usage --csv": list(csv.DictReader(io.StringIO(table)))}


def ledger(home):
    """The rows of the view that the manual offers for queries."""
    with contextlib.closing(sqlite3.connect(home.path / "ledger.sqlite")) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute("SELECT * FROM requests ORDER BY started")]
