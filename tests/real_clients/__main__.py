"""Runs the tests of other people's clients, which call home when they can. Arguments go to pytest.

So the tests, their gateways and their clients get a network that has only loopback, an empty home
folder, and none of the user's environment.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import MODEL, Home, pinned_engine

from .common import PROD, STORE

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
QUIET = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    # Or it reads the nearest .env.
    "LITELLM_MODE": "PRODUCTION",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def outside(args):
    # Whatever has to be downloaded.
    store = Home(STORE, pinned_engine().parent.parent)
    store.run("internal", "image", timeout=900)
    if not store.json("ls"):
        store.run("pull", MODEL, "--as", PROD, timeout=900)
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "PATH": os.environ["PATH"], "NEARMETAL_CACHE": store.cache} | QUIET
        # Everyone is root inside, and would share /tmp/pytest-of-root.
        env["PYTEST_DEBUG_TEMPROOT"] = home
        unshare = ["unshare", "--user", "--map-root-user", "--net"]
        again = [sys.executable, "-m", __package__, "--inside", *args]
        return subprocess.run([*unshare, *again], env=env, check=False).returncode


def inside(args):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execv(sys.executable, [sys.executable, "-m", "pytest", Path(__file__).parent, *args])


sys.exit(inside(sys.argv[2:]) if sys.argv[1:2] == ["--inside"] else outside(sys.argv[1:]))
