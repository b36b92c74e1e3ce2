"""The chat of `run`, on a pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess
import termios

import pytest

from harness import BINARY, MODEL, wait_until

pytest_plugins = ["remote_mock"]

PROMPT = ">>> "
CTRL_A, CTRL_C, CTRL_D, UP = "\x01", "\x03", "\x04", "\x1b[A"
PASTE_ON, PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"


class Chat:
    def __init__(self, process, keyboard):
        self.process = process
        self.keyboard = keyboard
        self.unread = b""

    def type(self, keys):
        os.write(self.keyboard, keys.encode(errors="surrogateescape"))

    def expect(self, text):
        """Waits for `text` on the screen, and returns what came before it."""

        def has_come():
            while select.select([self.keyboard], [], [], 0)[0]:
                self.unread += os.read(self.keyboard, 1 << 16)
            return text.encode() in self.unread

        wait_until(has_come, f"{text!r} on the screen")
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def wait_for_prompt(self):
        """Returns what came before the editor was ready for keys."""
        before = self.expect(PASTE_ON)
        self.expect(PROMPT)
        return before

    def send(self, keys):
        self.type(keys)
        return self.wait_for_prompt()


@contextlib.contextmanager
def chatting(home, *args, term="xterm", stdout=None):
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    # As its controlling terminal, so that Ctrl-C is a signal.
    command = ["setsid", "--ctty", BINARY, "run", *args]
    streams = {"stdin": terminal, "stdout": stdout or terminal, "stderr": terminal}
    process = subprocess.Popen(command, env=home.env | {"TERM": term}, **streams)
    try:
        yield Chat(process, keyboard)
    finally:
        process.kill()
        process.communicate()
        os.close(keyboard)
        os.close(terminal)


@pytest.fixture
def remote(home, mock):
    """A home whose target `mock` shows what it was sent."""
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    return home


def test_lines_are_edited_recalled_and_pasted(remote, mock):
    def conversation():
        return [message["content"] for message in mock.seen[None]["body"]["messages"]]

    with chatting(remote, "mock") as chat:
        chat.wait_for_prompt()
        chat.send(f"wörlx\x7fd{CTRL_A}hello \r")
        assert conversation() == ["hello wörld"]
        assert "Ctrl-D leaves" in chat.send(f"never sent{CTRL_C}")
        assert "not UTF-8" in chat.send("\udcff")
        chat.send(f"{UP} again\r")
        assert conversation() == ["hello wörld", "0 1 2 ", "hello wörld again"]
        chat.send("/clear\r")
        chat.send("\x1b[200~  if x:\r\t/bye\r\x1b[201~Why?\r")
        assert conversation() == ["  if x:\n\t/bye\nWhy?"]
        chat.type(CTRL_D)
        assert chat.process.wait(60) == 0
    kept = [path.read_bytes() for path in remote.path.rglob("*") if path.is_file()]
    assert kept
    assert not any(b"hello" in contents for contents in kept)


def test_ctrl_c_stops_an_answer_and_the_vm_gives_the_next(home):
    endless = ("--parallel", "1", "--", "--temp", "0", "--ignore-eos")
    with chatting(home, MODEL, *endless) as chat:
        chat.wait_for_prompt()
        for country, capital in [("France", "Paris"), ("Italy", "Rome")]:
            chat.type(f"What is the capital of {country}?\r")
            chat.expect(capital)
            assert "cut short" not in chat.send(CTRL_C)
        chat.type("/bye\r")
        assert chat.process.wait(60) == 0
    assert [row["outcome"] for row in home.json("requests")] == ["cancelled"] * 2


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_lines_typed_ahead_are_kept_and_a_pipe_gets_only_the_answers(remote, term):
    with chatting(remote, "mock", term=term, stdout=subprocess.PIPE) as chat:
        chat.type("One\nTwo\n/bye\n")
        chat.expect(PROMPT)
        assert chat.process.communicate(timeout=60)[0] == b"0 1 2 \n" * 2


def test_a_signal_at_the_prompt_leaves_the_terminal_as_it_was(remote):
    with chatting(remote, "mock") as chat:
        chat.wait_for_prompt()
        chat.process.terminate()
        assert chat.process.wait(60) == 143
        chat.expect(PASTE_OFF)
        wanted = termios.ECHO | termios.ICANON | termios.ISIG
        assert termios.tcgetattr(chat.keyboard)[3] & wanted == wanted
