"""The manual's `.env` for an MCP server, as the only settings that each library has."""

import subprocess
import sys

import pytest

from . import manual
from .common import ASK, MAX_TOKENS, SYSTEM

HEADING = "An MCP server of your own"
CHAT = "/v1/chat/completions"
AGENTS_SDK = f"""
from agents import Agent, ModelSettings, Runner, trace

# Before there is anything to upload.
assert trace("any").export() is None
model = "openai/" + os.environ["MODEL"]
settings = ModelSettings(max_tokens={MAX_TOKENS})
agent = Agent(name="guide", instructions="{SYSTEM}", model=model, model_settings=settings)
Runner.run_sync(agent, "{ASK}")
"""
LANGCHAIN = f"""
from langchain_openai import ChatOpenAI

ChatOpenAI(model=os.environ["MODEL"], max_tokens=5).invoke("{ASK}")
"""
LITELLM = f"""
os.environ |= {{"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}}
import litellm

turns = [{{"role": "user", "content": "{ASK}"}}]
litellm.completion("openai/" + os.environ["MODEL"], turns, max_tokens=5)
"""


def run(caller, code):
    lines = manual.block(caller, "guides/agents.md", HEADING, "sh").splitlines()
    env = dict(line.split("=") for line in lines)
    command = [sys.executable, "-c", f"import os, openai\n{code}"]
    subprocess.run(command, env=env, timeout=300, check=True)


def test_openais_sdk(caller):
    run(caller, manual.block(caller, "guides/agents.md", HEADING, "python"))
    caller.answered(CHAT, 1)
    assert caller.rows()[0]["tag"] == "summarise"


@pytest.mark.parametrize(
    ("code", "route"),
    [(AGENTS_SDK, "/v1/responses"), (LANGCHAIN, CHAT), (LITELLM, CHAT)],
    ids=["agents_sdk", "langchain", "litellm"],
)
def test_a_library(caller, code, route):
    run(caller, code)
    caller.answered(route, 1)
