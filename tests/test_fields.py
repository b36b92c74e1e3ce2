"""The table of request fields, against the SDKs' types, the engine, the manual and a real VM."""

import os
import random
import re
import typing
from collections import Counter

import pytest
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

import ggufs
from field_table import Generator, fields, objects, table, unpack
from harness import NAME, QUESTION

pytest_plugins = ["agent_vms"]

GOOD = {
    "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": QUESTION},
    "/completion": {"prompt": "Hi", "max_tokens": 2},
    "/tokenize": {"content": "Hi"},
    "/v1/embeddings": {"model": "embedder", "input": "a b"},
    "/v1/rerank": {"model": "reranker", "query": "a", "documents": ["a", "b"]},
}


def typed_dicts(annotation):
    if typing_extensions.is_typeddict(annotation):
        return [annotation]
    return [it for inner in typing.get_args(annotation) for it in typed_dicts(inner)]


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {word for inner in typing.get_args(annotation) for word in literals(inner)}


def unlisted(sdk_type, candidates, path):
    """The SDK's fields that the table says nothing of. A `type` that it lacks is refused."""
    hints = typing_extensions.get_type_hints(sdk_type)
    tags = literals(hints.get("type"))
    for object in candidates:
        if object["types"] and not tags & set(object["types"].split()):
            continue
        known = fields(object)
        for name, annotation in hints.items():
            if name not in known:
                yield from [] if name == "type" and object["types"] else [f"{path}{name}"]
            elif (outcome := unpack(known[name]["outcome"]))[0] == "honoured":
                for inner in typed_dicts(annotation):
                    yield from unlisted(inner, objects(outcome[1]), f"{path}{name}.")


@pytest.mark.parametrize(
    ("route", "sdk_type"),
    [
        ("/v1/chat/completions", chat_create_params.CompletionCreateParamsStreaming),
        ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
        ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
        ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
        ("/v1/messages", message_create_params.MessageCreateParamsStreaming),
        ("/v1/messages", beta_message_create_params.MessageCreateParamsStreaming),
        ("/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams),
    ],
)
def test_every_field_of_the_official_sdks_has_a_row(route, sdk_type):
    assert set(unlisted(sdk_type, [table()[route]], "")) == set()
    assert "model" in unlisted(sdk_type, [table()[route] | {"fields": []}], "")


def test_every_option_of_the_engine_has_a_row():
    source = (ggufs.engine_source() / "tools/server/server-schema.cpp").read_text()
    source = source.partition("task_params eval_llama_cmpl_schema")[0]
    source = re.sub(r"#if 0.*?#endif|//[^\n]*", "", source, flags=re.DOTALL)
    options = set(re.findall(r'(?:add\(\(new field_\w+|add_alias)\("(\w+)"', source))
    assert len(options) > 60
    assert options - set(fields(table()["/v1/chat/completions"])) == set()


def ask(server, route, **changes):
    return server.http.post(route, json={"model": NAME} | GOOD[route] | changes)


def outcomes(route, outcome):
    rows = fields(table()[route]).items()
    return [name for name, row in rows if unpack(row["outcome"])[0] == outcome]


def substance(answer):
    """An answer without what differs from one time to the next."""
    if isinstance(answer, dict):
        varying = {"id", "created", "created_at", "completed_at", "timings", "usage", "id_slot"}
        return {key: substance(value) for key, value in answer.items() if key not in varying}
    return [substance(item) for item in answer] if isinstance(answer, list) else answer


@pytest.mark.parametrize("route", GOOD)
def test_a_field_is_refused_by_name_or_changes_nothing_as_its_row_says(agents, route):
    for name in outcomes(route, "refused"):
        refusal = ask(agents, route, **{name: "yes"})
        assert refusal.status_code == 400
        assert refusal.json()["error"]["message"].startswith(f"{name} is not supported: ")

    plain = ask(agents, route, temperature=0)
    assert plain.status_code == 200, plain.text
    nulls = dict.fromkeys(fields(table()[route]).keys() - GOOD[route].keys() - {"model"})
    for more in [dict.fromkeys(outcomes(route, "no_bearing"), 3), nulls]:
        answer = ask(agents, route, **more | {"temperature": 0})
        assert substance(answer.json()) == substance(plain.json())


def test_no_request_gets_a_server_error_or_hurts_a_guest(agents):
    """Set FUZZ_SEED and FUZZ_REQUESTS for another run, or a longer one."""
    generator = Generator(random.Random(os.environ.get("FUZZ_SEED", "1")))
    for route in GOOD:
        ask(agents, route)
    before, statuses = {row["name"]: row["pids"] for row in agents.home.json("ps")}, Counter()
    for _ in range(int(os.environ.get("FUZZ_REQUESTS", "300"))):
        route = generator.rng.choice(list(GOOD))
        body = generator.change({"model": NAME} | GOOD[route], table()[route])
        # The VM's context of 8192 tokens is what ends an answer otherwise.
        for name in ("n_predict", "n", "n_cmpl"):
            if name == "n_predict" or body.get(name) == 128:
                body[name] = 2
        body |= {"stream": True} if generator.rng.random() < 0.3 else {}
        if isinstance(body.get("extra_params"), dict):
            body["extra_params"]["n_predict"] = 2
        response = agents.http.post(route, json=body, timeout=60)
        assert response.status_code in (200, 400, 422), (route, body, response.text)
        assert "vm_failed" not in response.text, (route, body, response.text)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > statuses.total() / 5
    assert {row["name"]: row["pids"] for row in agents.home.json("ps")}.items() >= before.items()
