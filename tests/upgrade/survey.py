"""The JSON of every route and command in the manual, asked for in the same way of both releases."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from harness import MODEL, QUESTION, ROOT, Home
from remote_mock import events

SCHEMA = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
TOOL = {"name": "visit", "description": "Visits a city.", "parameters": SCHEMA}
# The test model knows no tools, but it follows examples.
CALL = '<tool_call>\n{"name": "visit", "arguments": {"city": "Paris"}}\n</tool_call>'
EXAMPLES = ([{"role": "user", "content": "Go"}, {"role": "assistant", "content": CALL}] * 4)[:-1]


def generation_requests():
    """The label, route and body of each request that is sent both whole and streamed."""
    chat, responses, messages = "/v1/chat/completions", "/v1/responses", "/v1/messages"
    short = {"model": "prod", "max_tokens": 4}
    asked, prompt = short | {"messages": QUESTION}, short | {"prompt": "Once upon a"}
    usage = {"stream_options": {"include_usage": True}}
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    agent = {"model": "agent", "max_tokens": 48, "messages": EXAMPLES}
    turns = [turn | {"type": "message"} for turn in EXAMPLES]
    return [
        ("text", chat, asked | usage),
        ("logprobs", chat, asked | {"logprobs": True, "top_logprobs": 2}),
        ("schema", chat, asked | {"max_tokens": 48, "response_format": schema}),
        ("tools", chat, agent | {"tools": [{"type": "function", "function": TOOL}]}),
        ("remote", chat, asked | usage | {"model": "cloud"}),
        ("text", "/v1/completions", prompt | usage),
        ("logprobs", "/v1/completions", prompt | usage | {"logprobs": 2}),
        ("text", "/completion", {"model": "prod", "prompt": "Once upon a", "n_predict": 4}),
        ("text", responses, {"model": "prod", "input": QUESTION[0]["content"]}),
        (
            "tools",
            responses,
            {"model": "agent", "input": turns, "tools": [TOOL | {"type": "function"}]},
        ),
        ("text", messages, asked),
        ("tools", messages, agent | {"tools": [{"name": "visit", "input_schema": SCHEMA}]}),
    ]


def other_requests():
    """The label, method, route and body of each request that is not streamed."""
    asked = {"model": "prod", "messages": QUESTION, "max_tokens": 4}
    texts, orders = ["a b", "c"], "/control/orders"
    return [
        ("", "GET", "/health", None),
        ("", "GET", "/v1/models", None),
        ("", "GET", "/v1/models/prod", None),
        ("", "POST", "/tokenize", {"model": "prod", "content": "Once upon a"}),
        ("", "POST", "/v1/messages/count_tokens", asked),
        ("floats", "POST", "/v1/embeddings", {"model": "embedder", "input": texts}),
        (
            "base64",
            "POST",
            "/v1/embeddings",
            {"model": "embedder", "input": "a", "encoding_format": "base64"},
        ),
        ("", "POST", "/v1/rerank", {"model": "reranker", "query": "a", "documents": texts}),
        ("refused: no model", "POST", "/v1/chat/completions", asked | {"model": "nothing"}),
        ("refused: no object", "POST", "/v1/chat/completions", []),
        ("refused: too long", "POST", "/v1/completions", {"model": "prod", "prompt": "a " * 3000}),
        ("refused: no model", "POST", "/v1/messages", asked | {"model": "nothing"}),
        ("refused", "GET", "/v1/nothing", None),
        ("", "GET", "/control/vms", None),
        ("snapshot", "POST", f"{orders}/agent", {"order": "snapshot", "tag": "passing"}),
        ("clone", "POST", f"{orders}/agent", {"order": "clone", "tag": "passing", "to": "passing"}),
        ("", "POST", "/control/vms/passing", None),
        ("", "DELETE", "/control/vms/passing", None),
        ("restore", "POST", f"{orders}/agent", {"order": "restore", "tag": "passing"}),
        ("remove", "POST", f"{orders}/passing", {"order": "remove"}),
        ("remove", "POST", f"{orders}/agent", {"order": "remove", "tag": "passing"}),
    ]


def outcome(response):
    """A response as JSON. A refusal's status and code are its key, so they too must stay."""
    kind = response.headers.get("content-type", "").partition(";")[0]
    if kind == "text/event-stream":
        body = [json.loads(data) for data in events(response) if data.startswith("{")]
    else:
        body = response.json() if kind == "application/json" else response.text
    if response.is_error:
        code = body.get("error", {}).get("code") if isinstance(body, dict) else None
        return {f"refusal {response.status_code} {code or ''}".strip(): body}
    answered_by = response.headers.get("x-nearmetal-answered-by")
    return {"body": body, "X-Nearmetal-Answered-By": answered_by}


def routes(server):
    answers, http = {}, server.http
    for label, route, body in generation_requests():
        for form, stream in (("whole", False), ("streamed", True)):
            response = http.post(route, json=body | {"temperature": 0, "stream": stream})
            answers[f"POST {route} ({label}, {form})"] = outcome(response)
    for label, method, route, body in other_requests():
        name = f"{method} {route} ({label})".removesuffix(" ()")
        answers[name] = outcome(http.request(method, route, json=body))
    answers["GET /"] = outcome(http.get("/"))
    answers["GET /control/vms/prod/log"] = outcome(http.get("/control/vms/prod/log"))
    answers["GET /metrics"] = metrics(http.get("/metrics").text)
    answers["ps"] = server.home.json("ps")
    return answers | mcp(http)


def surprises(answers):
    """The refusals that were not meant to be. One in both releases would hide a route."""
    for label, answer in answers.items():
        if "refused" not in label and any(str(key).startswith("refusal") for key in answer):
            yield label, answer


def metrics(text):
    """Each metric's labels."""
    samples = re.findall(r"^(\w+)(\{.*\})? ", text, re.MULTILINE)
    return {name: dict(re.findall(r'(\w+)="([^"]*)"', labels)) for name, labels in samples}


def mcp(http):
    def call(method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        accept = {"Accept": "application/json, text/event-stream"}
        answer = outcome(http.post("/mcp", json=body, headers=accept).raise_for_status())["body"]
        answer = answer[-1] if isinstance(answer, list) else answer
        is_done = "result" in answer and not answer["result"].get("isError")
        return answer if is_done else {"refusal": answer}

    text = {"target": "prod", "text": "Paris"}
    tools = {
        "generate": {"target": "prod", "prompt": "Hi", "max_tokens": 4},
        "classify": text | {"labels": ["city", "fruit"]},
        "extract": text | {"schema": SCHEMA},
        "list_targets": {},
        "usage": {},
        "list_vms": {},
        "vm_log": {"target": "prod"},
    }
    listed = call("tools/list")["result"]["tools"]
    return {"MCP tools/list": {tool["name"]: tool for tool in listed}} | {
        f"MCP {name}": call("tools/call", name=name, arguments=arguments)
        for name, arguments in tools.items()
    }


def commands(home, files):
    """The commands with `--json` that do more than report on the home. They leave it as it was."""
    results = files / "llama-bench.jsonl"
    results.write_text('{"n_prompt": 0, "n_gen": 128, "samples_ts": [49, 50, 90]}')
    cases = files / "cases.csv"
    shutil.copy(ROOT / "tests/cases/sample.csv", cases)
    short = ("--rounds", "2", "--tokens", "8", "--prompt-tokens", "32")
    calls = {
        "pull": ("pull", files / "embedder.gguf", "--as", "passing"),
        "show --header": ("show", "passing", "--header"),
        "rm": ("rm", "passing"),
        "plan": ("plan", MODEL),
        "plan --hardware": ("plan", "--model-size", "40GB", "--hardware", "m4-max", "--vms", "2"),
        "eval": ("eval", cases, "prod", "cloud", "--max-parallel", "1", "--max-tokens", "8"),
        "bench": ("bench", "prod", *short),
        "bench --vms": ("bench", MODEL, *short, "--vms", "2", "--driver", "process"),
        "bench compare": ("bench", "compare", results, results),
        "doctor --self-test": ("doctor", "--self-test", MODEL, "--report", files / "report"),
    }
    return {label: home.json(*call) for label, call in calls.items()} | {"prune": prune(home)}


def prune(home):
    """Prunes with a cache of its own, as the home's has links to the user's builds."""
    with tempfile.TemporaryDirectory() as cache:
        unneeded = Path(cache, "engines/earlier")
        unneeded.mkdir(parents=True)
        (unneeded / "llama-server").write_text("An engine that no release has.")
        return Home(home.path, cache, home.binary).json("prune")
