"""A real PostgreSQL, and a proxy that makes the way to it faulty.

Tests import it before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import contextlib
import itertools
import json
import select
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

import pytest

from harness import ROOT

PASSWORD = "open-sesame"


class Postgres:
    """A server on a Unix socket and on a port of loopback. The role `app` owns each database."""

    def __init__(self, script, port):
        self.script = script
        self.port = port
        self.folder = Path(script.stdout.readline().strip())
        assert script.poll() is None, "PostgreSQL did not start"
        self.numbers = itertools.count()
        self.sql("postgres", f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")

    def tell(self, command):
        """Has the server `crash` or `start`."""
        print(command, file=self.script.stdin, flush=True)
        assert self.script.stdout.readline() == f"{command}\n"

    def client(self, name, database, *arguments, stdin=""):
        """What one of PostgreSQL's programs prints, run as the superuser."""
        program = (self.folder / "psql").resolve().with_name(name)
        login = ["-h", self.folder, "-p", str(self.port), "-U", "postgres", "-d", database]
        return subprocess.check_output([program, *login, *arguments], input=stdin, text=True)

    def sql(self, database, *statements):
        """The lines that the superuser's statements print."""
        commands = [f"--command={statement}" for statement in statements]
        options = ["-XqAt", "-v", "ON_ERROR_STOP=1"]
        return self.client("psql", database, *options, *commands).splitlines()

    def database(self):
        name = f"ledger{next(self.numbers)}"
        self.sql("postgres", f"CREATE DATABASE {name} OWNER app")
        return name

    def url(self, database, port=None):
        return f"postgres://app@127.0.0.1:{port or self.port}/{database}"


def set_ledger(home, url):
    (home.path / "config.toml").write_text(f"ledger = {json.dumps(url)}\n")
    home.env["PGPASSWORD"] = PASSWORD
    return home


@pytest.fixture(scope="session")
def postgres():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # A zone whose days are not UTC's.
    settings = ["listen_addresses=127.0.0.1", f"port={port}", "fsync=off", "timezone=Etc/GMT-14"]
    command = [ROOT / "scripts/scratch-postgres", *(f"-c {setting}" for setting in settings)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as script:
        yield Postgres(script, port)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def either_home(request, new_home):
    """Makes homes with an empty ledger: first on SQLite, and then on PostgreSQL."""
    if request.param == "sqlite":
        return new_home
    server = request.getfixturevalue("postgres")
    return lambda: set_ledger(new_home(), server.url(server.database()))


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client, has_sent_rows = self.server, self.request, False
        with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
            server.connect(proxy.upstream)
            peers = {client: server, server: client}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                proxy.is_flowing.wait()
                has_sent_rows |= source is client and b'[{"started_ns":' in data
                if source is server and has_sent_rows and proxy.answers_to_lose:
                    proxy.answers_to_lose -= 1
                    return
                peers[source].sendall(data)


@contextlib.contextmanager
def faulty_proxy(postgres):
    """Hangs while `is_flowing` is clear, and hangs up after each of `answers_to_lose` commits."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        proxy.upstream = f"{postgres.folder}/.s.PGSQL.{postgres.port}"
        proxy.port = proxy.server_address[1]
        proxy.is_flowing, proxy.answers_to_lose = threading.Event(), 0
        proxy.is_flowing.set()
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        yield proxy
        proxy.is_flowing.set()
        proxy.shutdown()
