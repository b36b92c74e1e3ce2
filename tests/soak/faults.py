"""What goes wrong, and what an operator does meanwhile."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from harness import BINARY, is_alive, wait_until

from .load import HANG_S

CHANGED = ["first", "second", "plain"]


def processes(site, names, sign):
    found = []
    for row in site.home.json("ps"):
        for pid in row["pids"] if row["name"] in names else []:
            with contextlib.suppress(OSError):
                if sign in Path(f"/proc/{pid}/cmdline").read_text():
                    found.append(pid)
    return found


def kill(site, rng, names, sign):
    pid = rng.choice(wait_until(lambda: processes(site, names, sign), f"a process with {sign}"))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def kill_engine(site, rng):
    kill(site, rng, ["plain"], "llama-server")


def kill_device(site, rng):
    kill(site, rng, [rng.choice(CHANGED)], "worker")


def kill_qemu(site, rng):
    kill(site, rng, [rng.choice(["first", "second"])], "qemu-system")


def kill_executor(site, _):
    """This ends all four VMs, even the one that is otherwise left alone."""

    def find():
        return next(filter(None, (row["executor_process"] for row in site.home.json("ps"))), None)

    pid = wait_until(find, "an executor")["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: (find() or {"pid": pid})["pid"] != pid, "its VMs to come back")
    site.epoch += 2


def replace_gateway(site, how):
    rows = site.home.json("ps")
    pids = [pid for row in rows for pid in row["pids"]]
    pids += [row["executor_process"]["pid"] for row in rows if row["executor_process"]]
    site.epoch += 1
    site.stop(how)
    wait_until(lambda: not any(map(is_alive, pids)), "the gateway's processes to end", timeout=10)
    site.start()
    site.epoch += 1


def kill_gateway(site, _):
    replace_gateway(site, signal.SIGKILL)


def drain_gateway(site, _):
    replace_gateway(site, signal.SIGTERM)


def fill_disk(site, rng):
    filler, end = site.disk / "filler", time.monotonic() + rng.uniform(5, 10)
    with open(filler, "wb") as file:
        # Over and over, since others free some.
        while time.monotonic() < end:
            disk = os.statvfs(site.disk)
            with contextlib.suppress(OSError):
                size = os.fstat(file.fileno()).st_size
                os.posix_fallocate(file.fileno(), size, disk.f_bavail * disk.f_frsize)
            time.sleep(0.1)
    filler.unlink()

    # Until then the ledger's rows are in memory, as documented, and a kill would lose them.
    def is_written():
        return "\nnearmetal_ledger_waiting_requests 0\n" in site.server.http.get("/metrics").text

    wait_until(is_written, "the ledger to catch up")


FAULTS = [kill_engine, kill_device, kill_qemu, fill_disk]


class Operator:
    def __init__(self, site, seed):
        self.site, self.rng, self.outcomes = site, random.Random(f"{seed} operator"), []

    def step(self):
        name = self.rng.choice(CHANGED)
        tags = [it["tag"] for it in self.site.home.json("vm", "snapshots", name)]
        changes = [["snapshot", name, f"t{len(self.outcomes)}"]] * 2
        changes += [["set", name, "--ctx", self.rng.choice(["512", "768"])]]
        changes += [["restore", name, tag] for tag in tags[-1:]]
        change = ["rm", f"{name}@{tags[0]}"] if len(tags) > 2 else self.rng.choice(changes)
        done = subprocess.run(
            [BINARY, "vm", *change],
            env=self.site.home.env,
            capture_output=True,
            text=True,
            timeout=HANG_S,
            check=False,
        )
        if done.returncode:
            assert done.returncode == 1, done.stderr
            print("vm", *change, "said", done.stderr[done.stderr.index("error: ") :].strip())
        self.outcomes.append(f"{change[0]} {'failed' if done.returncode else 'ok'}")
        time.sleep(1)
