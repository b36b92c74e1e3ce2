"""A fault in a running VM's doorbell or mailbox ends it with an error, never wrong text."""

import contextlib
import ctypes
import os
import re
import select
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from harness import MODEL, is_alive, wait_until

PIDFD_GETFD = 438
REQUESTS, REPLIES = 0, 8 * 2**20


class Wires:
    """The test's own copies of the descriptors that join QEMU and the device."""

    def __init__(self, server, stack):
        self.stack = stack
        self.device, self.qemu = server.status()["pids"]
        options = Path(f"/proc/{self.qemu}/cmdline").read_text()
        self.guest_end = self.borrow(self.qemu, re.search(r"id=doorbell,fd=(\d+)", options)[1])
        fds = Path(f"/proc/{self.device}/fd").iterdir()
        ends = [self.borrow(self.device, it.name) for it in fds if it.is_socket()]
        # Once one end of a pair has a name, the other can be told by it.
        with socket.socket(fileno=os.dup(self.guest_end)) as end:
            end.bind("")
            (self.device_end,) = (it for it in ends if peer(it) == end.getsockname())
        # The device maps the mailbox's pages side by side.
        maps = Path(f"/proc/{self.device}/maps").read_text()
        self.mailbox = int(re.search(r"^(\w+)-.*memfd:mailbox", maps, re.M)[1], 16)

    def borrow(self, pid, number):
        pidfd = os.pidfd_open(pid)
        fd = ctypes.CDLL(None, use_errno=True).syscall(PIDFD_GETFD, pidfd, int(number), 0)
        os.close(pidfd)
        assert fd >= 0, os.strerror(ctypes.get_errno())
        self.stack.callback(os.close, fd)
        return fd

    def last_number(self, half):
        with open(f"/proc/{self.device}/mem", "rb", buffering=0) as memory:
            return struct.unpack("Q", os.pread(memory.fileno(), 8, self.mailbox + half))[0]

    @contextlib.contextmanager
    def paused(self, pid):
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "the pause")
        yield
        os.kill(pid, signal.SIGCONT)


def peer(fd):
    with socket.socket(fileno=os.dup(fd)) as end:
        return end.getpeername()


def await_ring(end):
    assert select.select([end], [], [], 60)[0]


def ring(end, number):
    os.write(end, struct.pack("Q", number))


def repeat_a_request(wires, send):
    with wires.paused(wires.device):
        send()
        await_ring(wires.device_end)
        ring(wires.guest_end, wires.last_number(REQUESTS))


def repeat_a_reply(wires, send):
    ring(wires.device_end, wires.last_number(REPLIES))
    send()


def answer_from_a_stale_mailbox(wires, send):
    os.kill(wires.device, signal.SIGSTOP)
    send()
    await_ring(wires.device_end)
    ring(wires.device_end, wires.last_number(REQUESTS))


def lose_a_request(wires, send):
    with wires.paused(wires.device):
        send()
        await_ring(wires.device_end)
        os.read(wires.device_end, 8)


@pytest.fixture(scope="module")
def server(new_home):
    with new_home().serve(MODEL) as server:
        yield server


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (repeat_a_request, r"mailbox message \d+ was repeated"),
        (repeat_a_reply, r"mailbox message \d+ was repeated"),
        (answer_from_a_stale_mailbox, r"the mailbox holds message \d+ in place of"),
        pytest.param(lose_a_request, r"mailbox message \d+ was lost", marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_an_error_and_the_next_request_starts_afresh(server, fault, cause):
    assert server.greedy("1, 2, 3, 4, 5,", 6) == " 6, 7,"
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        wires, sent = Wires(server, stack), []
        fault(wires, lambda: sent.append(pool.submit(server.complete, "Once upon a time", 20)))
        response = sent[0].result()
    assert response.status_code == 502
    assert re.search(cause, server.cause())
    assert server.status()["state"] == "failed"
    assert not is_alive(wires.device)
    assert not is_alive(wires.qemu)


def test_a_device_that_dies_mid_stream_ends_it_with_an_error_event(server):
    # That forgets the back-off that the faults above have run up.
    server.home.run("stop", MODEL)
    stream = server.endless_stream()
    os.kill(server.status()["pids"][0], signal.SIGKILL)
    with pytest.raises(openai.APIError, match="its VM has ended"):
        list(stream)
    assert re.search("the device ended.*SIGKILL", server.cause())
