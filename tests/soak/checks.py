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
from .site import STORED, VMS

# An allocator keeps some of what a burst needed.
SLACK_KIB = 8192
# A device and an executor grow by this much in their first half minute of requests, and no more.
WARM_UP_KIB = 24576
# What the ledger may call a request, by what its client was told.
RECORDED_AS = {
    "invalid": ["refused"],
    "shutting_down": ["failed"],
    "vm_failed": ["failed", "refused"],
}


def tally(items):
    return dict(sorted(Counter(items).items()))


def answers(client, name):
    wait_until(lambda: client.ask(name) == "ok" or time.sleep(1), f"{name} to answer")


def descriptors(pid):
    """Each by its kind or its path, without the numbers that change. One may close meanwhile."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield re.sub(r"\d+", "", os.readlink(fd))


def weigh(site, client):
    """The gateway, the executor and the VM that is left alone, at rest and with all four VMs up."""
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
    pids = [site.server.process.pid, steady["executor_process"]["pid"], *steady["pids"]]
    for name, pid in zip(["gateway", "executor", "device", "qemu"], pids, strict=True):
        memory = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        fds = Counter(descriptors(pid))
        assert fds.pop("/memfd:prompt (deleted)", 0) <= cached, f"the {name} keeps prompts"
        print(f"{name}: {fds.total()} descriptors, {memory[1]} KiB")
        found[name] = {"pid": pid, "fds": fds, "kib": int(memory[1])}
    return found


def is_flat(early, late, was_warm):
    for name, then in early.items():
        assert late[name]["pid"] == then["pid"], f"the {name} that was left alone has ended"
        more = late[name]["fds"] - then["fds"]
        assert late[name]["fds"].total() <= then["fds"].total(), f"the {name} leaks {more}"
        slack = SLACK_KIB + (WARM_UP_KIB if name in ("executor", "device") and not was_warm else 0)
        # QEMU's cache of translated code grows, up to its fixed size.
        assert name == "qemu" or late[name]["kib"] <= then["kib"] + slack, f"the {name} grows"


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


def is_charged_fairly(site, request, row):
    if row is None:
        # A request may not have arrived, and its row dies with a gateway that is killed mid-way.
        # A gateway that is still starting has read neither the keys nor the ledger.
        unseen = request.outcome in ("cancelled", "no gateway", "starting")
        return unseen and (not request.pieces or request.epoch != site.epoch)
    cost = row["input_tokens"], row["output_tokens"]
    if request.outcome == "ok":
        return row["outcome"] == "ok" and cost == request.usage
    if request.manner == "malformed" and cost != (0, 0):
        return False
    (least_in, least_out), (most_in, most_out) = request.received(), request.asked()
    # A VM that dies takes its count of the input with it.
    least_in *= request.vm == "steady" and request.epoch == site.epoch
    is_between = least_in <= cost[0] <= most_in and least_out <= cost[1] <= most_out
    return is_between and row["outcome"] in RECORDED_AS.get(request.outcome, [row["outcome"]])


def ledger_agrees(site, clients):
    with contextlib.closing(sqlite3.connect(site.home.path / "ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        ledger.row_factory = sqlite3.Row
        rows = [dict(row) for row in ledger.execute("SELECT * FROM requests WHERE tag != ''")]
    recorded = {row["tag"]: row for row in rows}
    assert len(recorded) == len(rows), "a request is in the ledger twice"
    totals = {row["client"]: row for row in site.home.json("usage", "--by", "client")}
    for client in clients:
        outcomes = tally(request.outcome for request in client.requests)
        assert "ok" in outcomes, f"{client.name} never got an answer: {outcomes}"
        own = []
        for request in client.requests:
            row = recorded.pop(request.tag, None)
            facts = request, request.outcome, request.received(), request.asked(), row
            assert is_charged_fairly(site, request, row), facts
            own += [row] if row else []
        assert {row["client"] for row in own} == {client.name}
        total = totals[client.name]
        assert total["requests"] == len(own), total
        for tokens in ("input_tokens", "cached_tokens", "output_tokens"):
            assert total[tokens] == sum(row[tokens] for row in own), (total, tokens)
    assert not recorded, f"nobody asked for {recorded}"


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
