"""What must hold once the faults are over."""

import contextlib
import os
import re
import sqlite3
import time
from collections import Counter
from pathlib import Path

from harness import is_alive, wait_until

from .faults import CHANGED
from .load import TOKENS
from .site import STORED, VMS

# An allocator keeps some of what a burst needed.
SLACK_KIB = 8192


def tally(lists):
    return dict(sorted(Counter(item for items in lists for item in items).items()))


def answers(client, name):
    wait_until(lambda: client.ask(name) == "ok" or time.sleep(1), f"{name} to answer")


def descriptors(pid):
    """Each by its kind or its path, without the numbers that change. One may close meanwhile."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield re.sub(r"\d+", "", os.readlink(fd))


def weigh(site, client):
    """The gateway and the VM that is left alone, at rest and with all four VMs up."""
    for name in VMS:
        answers(client, name)
    wait_until(lambda: len(site.home.json("ps")) == len(VMS), "replaced VMs to end")
    # An ended VM keeps its log and a few descriptors until the next of its name starts.
    for name in CHANGED:
        site.home.run("stop", name)
        answers(client, name)
    time.sleep(2)
    (steady,) = (row for row in site.home.json("ps") if row["name"] == "steady")
    found, cached = {}, sum(row["cached_prompts"] for row in site.home.json("ps"))
    pids = [site.server.process.pid, *steady["pids"]]
    for name, pid in zip(["gateway", "device", "qemu"], pids, strict=True):
        memory = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        fds = Counter(descriptors(pid))
        assert fds.pop("/memfd:prompt (deleted)", 0) <= cached, f"the {name} keeps prompts"
        print(f"{name}: {fds.total()} descriptors, {memory[1]} KiB")
        found[name] = {"pid": pid, "fds": fds, "kib": int(memory[1])}
    return found


def is_flat(early, late):
    for name, then in early.items():
        assert late[name]["pid"] == then["pid"], f"the {name} that was left alone has ended"
        more = late[name]["fds"] - then["fds"]
        assert late[name]["fds"].total() <= then["fds"].total(), f"the {name} leaks {more}"
        # QEMU's cache of translated code grows, up to its fixed size.
        assert name == "qemu" or late[name]["kib"] <= then["kib"] + SLACK_KIB, f"the {name} grows"


def all_opens(site, client):
    assert [model["name"] for model in site.home.json("ls")] == [STORED]
    for name in VMS:
        for snapshot in site.home.json("vm", "snapshots", name):
            site.home.run("vm", "clone", f"{name}@{snapshot['tag']}", "copy")
            assert client.ask("copy") == "ok"
            (copy,) = (row for row in site.home.json("ps") if row["name"] == "copy")
            assert copy["resumed"] or not snapshot["state"]
            assert copy["warnings"] == []
            site.home.run("vm", "rm", "copy")


def ledger_agrees(site, clients):
    with contextlib.closing(sqlite3.connect(site.home.path / "ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        query = "SELECT tag, outcome, output_tokens FROM requests WHERE tag != ''"
        rows = ledger.execute(query).fetchall()
    recorded = {tag: rest for tag, *rest in rows}
    assert len(recorded) == len(rows), "a request is in the ledger twice"
    for client in clients:
        assert "ok" in client.outcomes.values()
        for tag, outcome in client.outcomes.items():
            if outcome == "ok":
                assert recorded.get(tag) == ["ok", TOKENS], (tag, recorded.get(tag))
            elif outcome == "vm_failed":
                assert recorded.get(tag, [None])[0] in ("failed", "refused"), tag


def nothing_is_left(site):
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    assert [pid for pid in children if is_alive(pid)] == []

    def is_litter(path):
        is_scratch = path.parent in (site.disk / "tmp", site.home.path / "run")
        is_scratch = is_scratch and path.suffix != ".lock"
        is_draft = path.name.startswith(".") or path.suffix in (".tmp", ".partial")
        return path.is_socket() or is_scratch or is_draft

    litter = list(filter(is_litter, site.disk.rglob("*")))
    assert not litter, litter
    assert "panicked" not in site.log.read_text()
