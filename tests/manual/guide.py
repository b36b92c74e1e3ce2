"""Follows a guide as its reader would: saves its files, and runs its `console` blocks."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"(?:as `(?P<file>\S+)`:\n\n)?```(?P<kind>\w+)\n(?P<text>.*?)```", re.DOTALL)
STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
GATEWAY = "http://127.0.0.1:8080"


def follow(text, home, folder):
    """Yields each command, the output that the guide shows, and the real output."""
    programs = f"{home.binary.parent}:{Path(sys.executable).parent}"
    env = home.env | {"PATH": f"{programs}:{home.env['PATH']}"}
    gateway = GATEWAY
    with contextlib.ExitStack() as stack:
        for block in BLOCK.finditer(text):
            if block["file"]:
                (folder / block["file"]).write_text(block["text"].replace(GATEWAY, gateway))
            if block["kind"] != "console":
                continue
            for command, shown in STEP.findall(block["text"]):
                if command.startswith("nearmetal serve"):
                    in_folder = ("env", "--chdir", folder)
                    server = home.serve(*shlex.split(command)[2:], wrapper=in_folder)
                    server = stack.enter_context(server)
                    gateway, output = server.url, server.log.read_text()
                else:
                    output = run(command.replace(GATEWAY, gateway), env, folder)
                yield command, shown, output.replace(gateway, GATEWAY)


def run(command, env, folder):
    """Runs a command with the variables that earlier ones have set."""
    (folder / ".variables").touch()
    script = f"set -ae -o pipefail; . ./.variables\n{command}\nexport -p >.variables"
    done = subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=env,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def landmarks(output):
    """What does not depend on the model or the machine: headings, JSON's keys and errors' codes."""
    headings = re.findall(r"^[A-Z][A-Z0-9/ ]+$", output, re.MULTILINE)
    keys = re.findall(r'"code":"\w+"|"\w+":', output)
    return {" ".join(it.split()) for it in headings + keys}
