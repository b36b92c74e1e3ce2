"""Sixteen clients on four VMs, while processes are killed and the disk fills.

The seed fixes each client's choices and the order of the faults and changes, but not their timing.
It runs in a mount namespace of its own, where a small disk can be made without root.
"""

import argparse
import ctypes
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import MODEL

from . import checks
from .faults import FAULTS, Operator, drain_gateway, kill_executor, kill_gateway
from .load import Client, Crew, references
from .site import Site

CLIENTS = 16
PR_SET_CHILD_SUBREAPER = 36


def inflict(site, faults, rng, pause):
    for fault in faults:
        time.sleep(pause * rng.uniform(0.5, 1.5))
        print(f"{time.strftime('%T')} {fault.__name__}", flush=True)
        fault(site, rng)


def soak(site, minutes, seed):
    rng = random.Random(seed)
    known = references(site, CLIENTS)
    clients = [Client(site, number, known, seed) for number in range(CLIENTS)]
    operator, pause = Operator(site, seed), min(10, 2 * minutes)
    site.start()
    start = time.monotonic()

    def until(share, faults, if_time_allows=()):
        with Crew([*clients, operator]):
            inflict(site, faults, rng, pause)
            while time.monotonic() - start < share * minutes * 60:
                inflict(site, [*if_time_allows, *faults], rng, pause)
        return checks.weigh(site, clients[0])

    # The last gateway and executor live for two thirds of the run, or leaks would die with them.
    early = until(1 / 3, [kill_gateway, kill_executor, *FAULTS], [drain_gateway])
    late = until(1, FAULTS)
    checks.is_flat(early, late, was_warm=minutes >= 5)
    checks.all_opens(site, clients[0])
    site.stop()
    checks.ledger_agrees(site, clients)
    checks.nothing_is_left(site)
    requests = [request for client in clients for request in client.requests]
    print("requests:", checks.tally(it.outcome for it in requests))
    print("of them lists:", checks.tally(it.outcome for it in requests if it.references[1:]))
    print("changes:", checks.tally(operator.outcomes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        again = [sys.executable, "-m", "soak", "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--user", "--map-root-user", "--mount", *again])
    # An orphan then becomes our child, and can be found.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder), options.model) as site:
        soak(site, options.minutes, options.seed)
    print("The soak passed")


main()
