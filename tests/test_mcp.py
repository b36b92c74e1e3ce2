"""The official MCP client against `nearmetal mcp` and /mcp."""

import contextlib
import json
import subprocess
import types

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from clients import add_key, bearer
from harness import BINARY, MODEL, NAME, wait_until

pytestmark = pytest.mark.anyio

TOOLS = {"generate", "classify", "extract", "list_targets", "usage"}
ADMIN_TOOLS = {"list_vms", "start_vm", "stop_vm", "vm_log"}
BRIEF = {"prompt": "Count to ten.", "max_tokens": 2, "temperature": 0}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def keyed(new_home):
    with new_home().serve(MODEL, "--driver", "process") as server:
        yield server


def over_stdio(server, key=None, **options):
    env = server.home.env | ({"NEARMETAL_KEY": key} if key else {})
    return Client(StdioServerParameters(command=str(BINARY), args=["mcp"], env=env), **options)


@contextlib.asynccontextmanager
async def over_http(server, key=None, **options):
    async with (
        httpx2.AsyncClient(headers=bearer(key), timeout=300, trust_env=False) as http,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http), **options) as client,
    ):
        yield client


both_ways = pytest.mark.parametrize("connect", [over_stdio, over_http])


async def call(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content or result.content[0].text


async def refusal(client, tool, /, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result.content
    return result.content[0].text


async def tools(client):
    return {tool.name for tool in (await client.list_tools()).tools}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@both_ways
async def test_a_real_vm_generates_classifies_and_extracts(vm, connect, mode):
    tag = f"{connect.__name__} {mode} é"
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    }
    async with connect(vm, mode=mode) as client:
        assert (await call(client, "list_targets"))["targets"] == [{"name": NAME, "remote": False}]
        question = {"prompt": "What is the capital of France?", "temperature": 0}
        answer = await call(client, "generate", **question, max_tokens=12, tag=tag)
        assert "Paris" in answer["text"]
        labels = ['a "fruit"', "véhicule"]
        sort = await call(client, "classify", text="An apple", labels=labels, tag=tag)
        assert sort["label"] in labels
        text = "Ada is 36 years old."
        found = await call(client, "extract", text=text, schema=schema, target=NAME, tag=tag)
        assert found["data"] == {"name": "Ada", "age": 36}
        total = (await call(client, "usage", tag=tag))["total"]
    assert total["requests"] == 3
    assert total["output_tokens"] == sum(one["output_tokens"] for one in (answer, sort, found))


@both_ways
async def test_a_cancelled_call_stops_the_model(vm, connect):
    tag = f"cancelled {connect.__name__}"
    endless = {"type": "array", "items": {"const": 1}, "minItems": 1000}
    arguments = {"text": "", "schema": endless, "max_tokens": 4000, "tag": tag}
    graphs = vm.status()["device"]["graphs_run"]

    def until(condition, what):
        return anyio.to_thread.run_sync(wait_until, condition, what)

    async with connect(vm) as client:
        async with anyio.create_task_group() as calls:
            calls.start_soon(client.call_tool, "extract", arguments)
            await until(lambda: vm.status()["device"]["graphs_run"] > graphs + 8, "some tokens")
            calls.cancel_scope.cancel()
        (row,) = await until(lambda: vm.home.json("usage", "--tag", tag), "the record")
    assert row["cancelled"] == 1
    assert 0 < row["output_tokens"] < 1000


@both_ways
async def test_a_key_is_limited_and_accounted_as_anywhere_else(keyed, connect):
    name = connect.__name__
    key = add_key(keyed.home, name, "--rate", "1/hour")
    async with connect(keyed, key) as client:
        assert await tools(client) == TOOLS
        assert (await call(client, "generate", **BRIEF))["cut_short"]
        assert "--rate limit of 1/hour" in await refusal(client, "generate", **BRIEF)
        assert "admin key" in await refusal(client, "stop_vm", target=NAME)
        (group,) = (await call(client, "usage", by=["client", "tag"]))["groups"]
        assert (group["client"], group["tag"], group["output_tokens"]) == (name, "mcp:generate", 2)
        assert "--monitor" in await refusal(client, "usage", client="owner")

        keyed.home.run("key", "set", name, "--rate", "none", "--target", "another")
        assert (await call(client, "list_targets"))["targets"] == []
        assert NAME in await refusal(client, "generate", **BRIEF, target=NAME)


async def test_a_revoked_key_stops_at_once(keyed):
    add_key(keyed.home, "another")
    key = add_key(keyed.home, "brief")
    async with over_stdio(keyed, key) as client:
        await call(client, "usage")
        keyed.home.run("key", "rm", "brief")
        assert "NEARMETAL_KEY is refused" in await refusal(client, "usage")
    for headers in (bearer(key), {}):
        assert keyed.http.post("/mcp", json={}, headers=headers).status_code == 401


async def test_only_an_admin_is_shown_a_host_path(home):
    keys = [add_key(home, "agent"), add_key(home, "ops", "--admin")]
    (home.path / "ledger.sqlite").write_text("This is not a database.")
    # A loop where the gateway's folder would be, so that looking for the gateway fails.
    (home.path / "run").symlink_to("run")
    no_gateway = types.SimpleNamespace(home=home)
    for key, is_admin in zip(keys, (False, True), strict=True):
        async with over_stdio(no_gateway, key) as client:
            assert (home.path.name in await refusal(client, "list_targets")) == is_admin
            assert home.path.name not in await refusal(client, "usage")


async def test_an_admin_manages_vms_but_downloads_nothing(keyed):
    async with over_http(keyed, add_key(keyed.home, "ops", "--admin")) as client:
        assert await tools(client) == TOOLS | ADMIN_TOOLS
        await call(client, "stop_vm", target=NAME)
        assert (await call(client, "list_vms"))["vms"] == []
        await call(client, "start_vm", target=NAME)
        (row,) = (await call(client, "list_vms"))["vms"]
        assert (row["name"], row["state"]) == (NAME, "running")
        assert await call(client, "vm_log", target=NAME) in keyed.logs()
        assert "no model" in await refusal(client, "start_vm", target="org/not-pulled")


async def test_bad_calls_say_what_is_wrong(keyed):
    async with over_stdio(keyed) as client:
        assert "prompt" in await refusal(client, "generate")
        assert "2 to 200 labels" in await refusal(client, "classify", text="a", labels=["b"])
        cut = await refusal(client, "extract", text="a", schema={"type": "object"}, max_tokens=1)
        assert "raise max_tokens" in cut
        assert "year first" in await refusal(client, "usage", since="1/2/26")


def test_stdout_holds_only_json_rpc_during_a_verbose_pull(home, model_file):
    (home.path / "models").unlink()
    hello = {"name": "test", "version": "1"}
    opening = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": hello}
    pull = {"name": "pull_model", "arguments": {"model": str(model_file)}}
    messages = [
        {"id": 1, "method": "initialize", "params": opening},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": pull},
        {"id": 3, "method": "tools/call", "params": {"name": "list_targets"}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = home.env | {"RUST_LOG": "trace"}
    with subprocess.Popen([BINARY, "mcp", "--verbose"], env=env, text=True, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
        answers = [json.loads(server.stdout.readline()) for _ in range(3)]
        rest, log = server.communicate(timeout=30)
    assert (rest, server.returncode) == ("", 0)
    texts = {one["id"]: one["result"]["content"][0]["text"] for one in answers[1:]}
    assert texts[2] == home.json("ls")[0]["name"]
    assert "nearmetal serve" in texts[3]
    assert '"pull_model" done' in log
