"""Codex and Claude Code themselves, set up as the manual says.

Their prompts are cut down to the test model's context.
"""

import json
import os
import shlex
import subprocess

import pytest

from harness import BINARY

from . import manual
from .common import ASK, INSTALLED, PROD, SYSTEM, serve

CODEX = ["node", INSTALLED / "node_modules/@openai/codex/bin/codex.js"]
CLAUDE = ["node", INSTALLED / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"]
# What the manual's --ctx is.
CONTEXT = 65536


# The second refuses a system turn that is not the first, and both agents send such turns.
@pytest.fixture(scope="module", params=["Qwen-Qwen2.5-7B-Instruct.jinja", "Qwen3.5-4B.jinja"])
def gateway(request, new_home):
    # The model cannot think, and may never end, while an agent takes a cut answer for an error.
    # So each answer stops after its first word.
    flags = ["--reasoning", "off", "--reverse-prompt", " "]
    with serve(new_home(), request.param, *flags) as server:
        yield server


def process_options(home, **env):
    """For a process in an empty folder, with `nearmetal` on its path."""
    project = home / "project"
    project.mkdir(exist_ok=True)
    env |= {"HOME": home, "PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
    return {"env": env, "cwd": project, "text": True}


def run(home, command, **env):
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=300,
        check=False,
        **process_options(home, **env),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def configure_codex(caller, home, *headings):
    (home / ".codex").mkdir()
    blocks = [manual.block(caller, "guides/agents.md", heading, "toml") for heading in headings]
    (home / ".codex/config.toml").write_text("\n".join(blocks))


def run_claude(caller, home, *args, before=""):
    """The events of one answer. `before` is a line for the shell."""
    args = ["-p", ASK, "--system-prompt", SYSTEM, "--output-format", "stream-json", *args]
    script = f"""
        claude() {{ {shlex.join(map(str, CLAUDE))} "$@"; }}
        {manual.block(caller, "guides/agents.md", "Claude Code", "sh")}
        {before}
        claude --verbose {shlex.join(args)}
    """
    env = {"CLAUDE_CODE_MAX_RETRIES": "0", "NEARMETAL_HOME": caller.home.path}
    return run(home, ["sh", "-ec", script], **env)


def assert_tools_of_an_ordinary_key(names):
    assert "generate" in names
    assert "stop_vm" not in names


@pytest.mark.parametrize(
    "setting",
    # The gateway takes the default search, as that finds nothing.
    ['web_search="cached"', 'sandbox_mode="danger-full-access"'],
    ids=["search", "full_access"],
)
def test_codex(caller, tmp_path, setting):
    configure_codex(caller, tmp_path, "Codex")
    (tmp_path / "instructions.md").write_text(SYSTEM)
    settings = [
        setting,
        f'model_instructions_file="{tmp_path}/instructions.md"',
        # The largest namespace of tools.
        "agents.enabled=false",
        "model_providers.nearmetal.request_max_retries=0",
        "model_providers.nearmetal.stream_max_retries=0",
    ]
    # With --strict-config, a key that Codex does not know is an error.
    args = ["exec", "--strict-config", "--skip-git-repo-check", "--json", ASK]
    args += [f"--config={it}" for it in settings]
    *_, answer, end = run(tmp_path, [*CODEX, *args], NEARMETAL_KEY=caller.key)
    assert (answer["item"]["type"], end["type"]) == ("agent_message", "turn.completed")
    assert answer["item"]["text"].strip()
    usage = end["usage"]["input_tokens"], end["usage"]["output_tokens"]
    assert caller.answered("/v1/responses", 1) == [usage]


def test_codex_gets_the_tools(caller, tmp_path):
    configure_codex(caller, tmp_path, "Codex", "Tools for Codex")
    home = f'--config=mcp_servers.nearmetal.env.NEARMETAL_HOME="{caller.home.path}"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options = pipes | process_options(tmp_path, NEARMETAL_KEY=caller.key)
    with subprocess.Popen([*CODEX, "app-server", "--strict-config", home], **options) as codex:

        def call(method, **params):
            request = {"id": method, "method": method, "params": params}
            print(json.dumps(request), file=codex.stdin, flush=True)
            return next(it for it in map(json.loads, codex.stdout) if it.get("id") == method)

        call("initialize", clientInfo={"name": "test", "version": "1"})
        (server,) = call("mcpServerStatus/list")["result"]["data"]
    assert_tools_of_an_ordinary_key(server["tools"])


def test_claude_code(caller, tmp_path):
    *_, answer = run_claude(caller, tmp_path, "--tools", "Read,Edit,ToolSearch")
    assert answer["result"].strip()
    assert answer["modelUsage"][PROD]["contextWindow"] == CONTEXT
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    usage = sum(answer["usage"][name] for name in inputs), answer["usage"]["output_tokens"]
    assert caller.answered("/v1/messages", 1) == [usage]


def test_each_of_claude_codes_aliases_is_our_model(caller, tmp_path):
    aliases = ["haiku", "sonnet", "opus", "fable"]
    for alias in aliases:
        run_claude(caller, tmp_path, "--tools", "", "--model", alias)
    caller.answered("/v1/messages", len(aliases))


def test_claude_code_gets_the_tools(caller, tmp_path):
    add = manual.block(caller, "guides/agents.md", "Tools for Claude Code", "sh")
    events = run_claude(caller, tmp_path, "--tools", "", before=add)
    (start,) = (event for event in events if event.get("subtype") == "init")
    assert_tools_of_an_ordinary_key([it.removeprefix("mcp__nearmetal__") for it in start["tools"]])
    caller.answered("/v1/messages", 1)
