"""An emulated machine in which KVM works, as QEMU emulates AMD's SVM. It has no network card."""

import base64
import contextlib
import json
import os
import shlex
import socket
import subprocess
import time

from harness import wait_until

from .roots import USER

# Everything in it is slow, and its own guests are slower still.
TIMEOUT = 900
PROMPT, TOKENS = "Once upon a time", 8
# The test host has one core. With two, its KVM guests now and then reset, even stock Linux.
QEMU = """qemu-system-x86_64 -nodefaults -nic none -display none -machine q35 -m 4G -smp 1
    -accel tcg,tb-size=1024 -cpu max,-erms,-fsrm,-la57 -kernel kernel -initrd initrd
    -drive file=disk.ext2,format=raw,if=virtio,cache=unsafe -serial file:console
    -virtfs local,path=share,mount_tag=share,security_model=none,readonly=on
    -chardev socket,id=agent,fd={agent} -device virtio-serial-pci
    -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0"""
KERNEL = (
    "root=/dev/vda rootfstype=ext4 rw console=ttyS0 no_timer_check tsc=reliable mitigations=off"
)

# Its clock runs at a quarter of ours, so that a guest that is emulated twice over keeps nearmetal's
# deadlines. By that clock its TSC is four times as fast as this machine's.
SLOW_CLOCK = {"LD_PRELOAD": "/usr/$LIB/faketime/libfaketimeMT.so.1", "FAKETIME": "+0 x0.25"}


class Machine:
    """It runs on a copy of a root in `folder`, and has `folder/share` at /mnt."""

    def __init__(self, root, folder):
        self.folder = folder
        subprocess.run(["cp", "--sparse=always", *root.iterdir(), folder], check=True)

    def boot(self):
        ours, theirs = socket.socketpair()
        with theirs, ours:
            command = [*QEMU.format(agent=theirs.fileno()).split(), "-append", KERNEL]
            self.qemu = subprocess.Popen(
                command, cwd=self.folder, env=os.environ | SLOW_CLOCK, pass_fds=[theirs.fileno()]
            )
            ours.settimeout(TIMEOUT)
            self.agent = ours.makefile("rw")
        # QEMU keeps this until the agent has opened its port.
        self.ask("guest-ping")
        assert self.root("systemctl is-system-running --wait").strip() == "running"

    def reboot(self):
        self.send("guest-shutdown")
        self.qemu.wait(TIMEOUT)
        self.agent.close()
        self.boot()

    def pull_the_plug(self):
        self.qemu.kill()
        self.qemu.wait()
        (self.folder / "disk.ext2").unlink()

    def send(self, command, arguments=None):
        print(json.dumps({"execute": command, "arguments": arguments or {}}), file=self.agent)
        self.agent.flush()

    def ask(self, command, arguments=None):
        self.send(command, arguments)
        answer = json.loads(self.agent.readline())
        assert "error" not in answer, answer
        return answer["return"]

    def root(self, script, status=0):
        """Runs a script to its end, and returns its stdout. Its stderr is then in `self.stderr`."""
        start = time.monotonic()
        call = {"path": "/bin/bash", "arg": ["-ec", script], "capture-output": True}
        pid = self.ask("guest-exec", call)

        def ended():
            time.sleep(0.5)
            state = self.ask("guest-exec-status", pid)
            return state["exited"] and state

        state = wait_until(ended, script, TIMEOUT)
        out, self.stderr = (
            base64.b64decode(state.get(f"{name}-data", "")).decode() for name in ("out", "err")
        )
        print(f"$ {script}  # {time.monotonic() - start:.0f} s\n{out}{self.stderr}")
        assert state.get("exitcode") == status, self.stderr
        return out

    def user(self, script, status=0):
        """Logs in as the normal user, with a session of systemd's, to run a script."""
        return self.root(f"su --login {USER} -c {shlex.quote(script)}", status)

    def nearmetal(self, *args):
        return json.loads(self.user(shlex.join(["nearmetal", *args, "--json"])))

    def status(self, name):
        (row,) = (row for row in self.nearmetal("ps") if row["name"] == name)
        return row

    def wait_for_gateway(self):
        """Waits as root, so that nobody logs in."""
        self.root("until curl -fs localhost:8080/health; do sleep 2; done")

    def complete(self, model):
        """Greedy tokens with their log-probabilities, and whether the prompt was cached."""
        body = {"model": model, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
        body = json.dumps(body | {"ignore_eos": True, "logprobs": 1})
        call = ["curl", "--fail-with-body", "-sS", "localhost:8080/v1/completions", "--json", body]
        answer = json.loads(self.root(shlex.join([*call, "-w", "%{stderr}%{time_total}"])))
        # The guest's own clock does not run fast.
        timings = answer["timings"]
        assert timings["prompt_ms"] + timings["predicted_ms"] < float(self.stderr) * 1000
        tokens = answer["choices"][0]["logprobs"]["content"]
        assert len(tokens) == TOKENS
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [(token["id"], token["logprob"]) for token in tokens], cached > 0


@contextlib.contextmanager
def running(root, folder):
    machine = Machine(root, folder)
    try:
        machine.boot()
        yield machine
    finally:
        machine.pull_the_plug()
