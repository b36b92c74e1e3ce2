"""Makes a home with an earlier release, opens it with this build, and prints each difference.

`scripts/check-upgrade` builds the release, and runs this.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import remote_mock
from clients import bearer
from harness import QUESTION, Home, share_builds

from . import survey
from .compare import changed_values, lost_fields
from .site import REMOTE_KEY, SUSPENDED, fill, gateway, holdings, ledger, story, warm_up


class Differences:
    def __init__(self):
        self.count = 0

    def add(self, label, found):
        for path, change in found:
            self.count += 1
            print(f"DIFFERS  {label}: {path} {change}", flush=True)

    def values(self, label, old, new):
        self.add(label, changed_values(old, new))

    def fields(self, old, new):
        for label, answer in old.items():
            self.add(label, lost_fields(answer, new[label]))


def step(text):
    print(text, file=sys.stderr, flush=True)


def resumed(server, target, is_cached=False):
    """A VM's answer, and what it started from: a ready snapshot counts as `resumed` too."""
    answer = story(server, target, is_cached)
    status, log = server.status(target), server.home.run("logs", target).stdout
    places = re.findall(rf"Resumed from {re.escape(str(server.home.path))}/(\w+)", log)
    return answer | {"resumed": status["resumed"], "from": places[-1:]}


def admissions(server, site):
    """The status that each key gets, and that the names in config.toml get."""

    def status(client, model="prod", **headers):
        body = {"model": model, "messages": QUESTION, "max_tokens": 1}
        headers |= bearer(site.keys[client])
        return server.http.post(remote_mock.CHAT, json=body, headers=headers).status_code

    site.remote.seen.clear()
    statuses = {client: status(client) for client in site.keys} | {
        "n8n on another VM": status("n8n", "twin"),
        "the allowed host": status("admin", Host="llm.example.com"),
        "the allowed origin": status("admin", Origin="https://app.example.com"),
        "another host": status("admin", Host="other.example.com"),
        "the remote": status("admin", "cloud"),
    }
    sent = [
        (it["headers"]["Authorization"], it["body"]["model"]) for it in site.remote.seen.values()
    ]
    return statuses | {"what the remote gets": sent}


def check(old, new, files, remote):
    step("The release fills a home")
    site = fill(old, files, remote)
    texts = warm_up(old, site)
    step("The release answers every route and command")
    with gateway(old, site.keys["admin"]) as server:
        admitted, answers = admissions(server, site), survey.routes(server)
    assert not (refusals := dict(survey.surprises(answers))), f"the release refuses {refusals}"
    reports = survey.commands(old, files)
    held, rows = holdings(old), ledger(old)

    differences = Differences()
    step("This build opens the home")
    for label, report in holdings(new).items():
        differences.values(label, held[label], report)
    step("This build resumes the VMs, and answers every route")
    with gateway(new, site.keys["admin"]) as server:
        new.run("vm", "restore", "prod", "warm")
        for target in ("prod", "twin", *SUSPENDED):
            place = "suspended" if target in SUSPENDED else "vms"
            expected = texts[target] | {"resumed": True, "from": [place]}
            differences.values(f"resuming {target}", expected, resumed(server, target))
        differences.values("keys and config.toml", admitted, admissions(server, site))
        now = survey.routes(server)
        differences.fields(answers, now)
        differences.add("a new refusal", survey.surprises(now))
    step("This build runs every command")
    differences.fields(reports, survey.commands(new, files))
    differences.values("the ledger", rows, ledger(new)[: len(rows)])

    # No key may hit a prompt whose owner is unknown.
    step("This build finds the snapshot's prompt, once there are no keys")
    for key in new.json("key", "ls"):
        new.run("key", "rm", key["name"])
    new.run("vm", "clone", "prod@warm", "late")
    with gateway(new, None) as server:
        expected = texts["warm"] | {"resumed": True, "from": ["vms"]}
        differences.values("the snapshot's prompt", expected, resumed(server, "late", True))
    differences.values("ls, after prune", held["ls"], new.json("ls"))

    print(
        f"{differences.count} differences in {len(held)} reports on the home, "
        f"{len(rows)} rows of the ledger, {len(texts)} resumed VMs, "
        f"and the fields of {len(answers) + len(reports)} answers"
    )
    return differences.count


def main():
    parser = argparse.ArgumentParser(prog="upgrade", description=__doc__)
    parser.add_argument("release", type=Path, help="the earlier release's binary")
    release = parser.parse_args().release.resolve()
    with tempfile.TemporaryDirectory(prefix="upgrade") as top, remote_mock.serve() as remote:
        path, cache, files = folders = [Path(top, name) for name in ("home", "cache", "files")]
        for folder in folders:
            folder.mkdir()
        old, new = Home(path, share_builds(cache), release), Home(path, cache)
        for home in (old, new):
            home.env["CLOUD"] = REMOTE_KEY
        return 1 if check(old, new, files, remote) else 0


sys.exit(main())
