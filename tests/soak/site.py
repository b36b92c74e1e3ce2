"""A home on a small disk, its four VMs and its gateway."""

import functools
import signal
import subprocess

from clients import add_key, bearer
from harness import BINARY, Home, Server, share_builds

# Only with the process driver is the engine a process of the host's, which can be killed alone.
VMS = {"steady": [], "first": [], "second": [], "plain": ["--driver", "process"]}
STORED = "small"
# The default of `shutdown_grace`.
GRACE_S = 20


class Site:
    def __init__(self, folder, model):
        self.disk, self.log, self.model = folder / "My Disk é", folder / "gateway.log", model
        self.server, self.address = None, "127.0.0.1:0"
        # Odd while the gateway is being replaced.
        self.epoch = 0

    def __enter__(self):
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3g", "none", self.disk], check=True)
        for name in ("cache", "tmp"):
            (self.disk / name).mkdir()
        share_builds(self.disk / "cache")
        self.home = Home(self.disk / "home", self.disk / "cache")
        self.home.env["TMPDIR"] = str(self.disk / "tmp")
        self.home.run("pull", self.model, "--as", STORED, timeout=900)
        for name, settings in VMS.items():
            self.home.run("vm", "create", name, "--model", STORED, "--ctx", "512", *settings)
        return self

    def __exit__(self, failure, *_):
        if self.server:
            if failure:
                subprocess.run([BINARY, "ps"], env=self.home.env, check=False)
                print(self.log.read_text()[-8000:])
            self.stop()
        subprocess.run(["umount", "--lazy", self.disk], check=True)

    @functools.cached_property
    def monitor(self):
        """Made late, since the first key shuts out those who have none."""
        return bearer(add_key(self.home, "monitor", "--monitor"))

    def start(self):
        assert not self.log.exists() or "panicked" not in self.log.read_text()
        with open(self.log, "w") as log:
            command = [BINARY, "serve", "--listen", self.address, *VMS]
            process = subprocess.Popen(command, env=self.home.env, stderr=log)
        self.server = Server(self.home, process, self.log)
        self.server.http.headers.update(self.monitor)
        self.address = self.server.url.removeprefix("http://")

    def stop(self, how=signal.SIGTERM):
        self.server.process.send_signal(how)
        self.server.process.wait(timeout=GRACE_S + 30)
