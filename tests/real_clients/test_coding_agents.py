"""Codex and Claude Code themselves, with prompts cut down to the test model's context."""

import json
import os
import subprocess

import pytest

from .common import ASK, INSTALLED, PROD, SYSTEM, serve

PACKAGES = INSTALLED / "node_modules"


# The second refuses a system turn that is not the first, and both agents send such turns.
@pytest.fixture(scope="module", params=["Qwen-Qwen2.5-7B-Instruct.jinja", "Qwen3.5-4B.jinja"])
def gateway(request, new_home):
    # The model cannot think, and may never end, while an agent takes a cut answer for an error.
    # So each answer stops after its first word.
    flags = ["--reasoning", "off", "--reverse-prompt", " "]
    with serve(new_home(), request.param, *flags) as server:
        yield server


def run(home, script, *args, **env):
    """Its output, from an empty folder."""
    project = home / "project"
    project.mkdir()
    done = subprocess.run(
        ["node", PACKAGES / script, *args],
        env={"HOME": home, "PATH": os.environ["PATH"]} | env,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_codex(caller, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/instructions.md").write_text(SYSTEM)
    (tmp_path / ".codex/config.toml").write_text(f"""
        model = "{PROD}"
        model_provider = "nearmetal"
        model_instructions_file = "instructions.md"
        analytics.enabled = false
        # The largest namespace of tools. Two others stay, and so does web search.
        agents.enabled = false

        [model_providers.nearmetal]
        name = "nearmetal"
        base_url = "{caller.url}/v1"
        env_key = "NEARMETAL_KEY"
        request_max_retries = 0
        stream_max_retries = 0
    """)
    args = ["exec", "--skip-git-repo-check", "--json", ASK]
    output = run(tmp_path, "@openai/codex/bin/codex.js", *args, NEARMETAL_KEY=caller.key)
    *_, answer, end = map(json.loads, output.splitlines())
    assert (answer["item"]["type"], end["type"]) == ("agent_message", "turn.completed")
    assert answer["item"]["text"].strip()
    usage = end["usage"]["input_tokens"], end["usage"]["output_tokens"]
    assert caller.answered("/v1/responses", 1) == [usage]


def test_claude_code(caller, tmp_path):
    env = {
        "ANTHROPIC_BASE_URL": caller.url,
        "ANTHROPIC_AUTH_TOKEN": caller.key,
        "ANTHROPIC_MODEL": PROD,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": PROD,
        "API_TIMEOUT_MS": "1200000",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    args = ["-p", ASK, "--output-format", "json", "--system-prompt", SYSTEM]
    args += ["--tools", "Read,Edit,ToolSearch"]
    answer = json.loads(run(tmp_path, "@anthropic-ai/claude-code/cli-wrapper.cjs", *args, **env))
    assert answer["result"].strip()
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    usage = sum(answer["usage"][name] for name in inputs), answer["usage"]["output_tokens"]
    assert caller.answered("/v1/messages", 1) == [usage]
