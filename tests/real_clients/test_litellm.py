"""LiteLLM, as a client of OpenAI's API and of Anthropic's."""

import json

import litellm
import numpy
import pytest
from langchain_core.utils.function_calling import convert_to_openai_tool

from .common import (
    ARGUMENTS,
    ASK,
    ASK_FOR_CALL,
    MAX_TOKENS,
    PROD,
    REPORT,
    SYSTEM,
    Place,
    capital,
    weather,
)

ROUTES = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages"}
TURNS = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASK_FOR_CALL}]
NAMED = {"type": "function", "function": {"name": "weather"}}
both_apis = pytest.mark.parametrize("provider", ROUTES)


def ask(caller, provider, turns, stream, **more):
    url = caller.url + ("/v1" if provider == "openai" else "")
    more |= {"api_base": url, "api_key": caller.key, "max_retries": 0}
    if stream:
        more |= {"stream": True, "stream_options": {"include_usage": True}}
    answer = litellm.completion(f"{provider}/{PROD}", turns, **more)
    return litellm.stream_chunk_builder(list(answer)) if stream else answer


@both_apis
@pytest.mark.parametrize(
    ("functions", "choice"),
    [([weather], "required"), ([capital, weather], NAMED)],
    ids=["any", "named"],
)
def test_a_tool_call_and_its_second_turn(caller, provider, stream, functions, choice):
    more = {"tools": [convert_to_openai_tool(it) for it in functions], "max_tokens": MAX_TOKENS}
    first = ask(
        caller, provider, TURNS, stream, tool_choice=choice, parallel_tool_calls=False, **more
    )
    assert first.choices[0].finish_reason == "tool_calls"
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)

    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    second = ask(caller, provider, [*TURNS, first.choices[0].message, result], stream, **more)
    assert "sunny" in second.choices[0].message.content
    usage = [(it.usage.prompt_tokens, it.usage.completion_tokens) for it in (first, second)]
    assert caller.answered(ROUTES[provider], 2) == usage


@both_apis
def test_structured_output(caller, provider, stream):
    answer = ask(caller, provider, TURNS, stream, response_format=Place, max_tokens=MAX_TOKENS)
    assert json.loads(answer.choices[0].message.content) == ARGUMENTS
    caller.answered(ROUTES[provider], 1)


def test_its_default_of_more_tokens_than_the_context_holds(caller):
    answer = ask(caller, "anthropic", [{"role": "user", "content": ASK}], stream=False)
    assert "Paris" in answer.choices[0].message.content


def test_embeddings(bert_caller):
    access = {"api_base": f"{bert_caller.url}/v1", "api_key": bert_caller.key}
    answer = litellm.embedding("openai/embedder", ["a b b a", "b"], **access)
    vectors = [item["embedding"] for item in answer.data]
    assert numpy.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert [row["input_tokens"] for row in bert_caller.rows()] == [answer.usage.prompt_tokens]


def test_reranking(bert_caller):
    access = {"api_base": f"{bert_caller.url}/v1", "api_key": bert_caller.key}
    answer = litellm.rerank("hosted_vllm/reranker", "a", ["a b b a", "b", "a"], top_n=2, **access)
    best, next_best = answer.results
    assert best["relevance_score"] > next_best["relevance_score"]
    assert [row["outcome"] for row in bert_caller.rows()] == ["ok"]
