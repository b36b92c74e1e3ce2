"""LangChain's chat models on all three APIs, and its embeddings."""

import functools
import importlib.metadata
import operator

import numpy
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from . import manual
from .common import ARGUMENTS, ASK, ASK_FOR_CALL, MAX_TOKENS, PROD, SYSTEM, Place, capital, weather

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TURNS = [("system", SYSTEM), ("user", ASK_FOR_CALL)]
every_api = pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])


def chat_model(caller, route, **more):
    settings = {"model": PROD, "api_key": caller.key, "max_tokens": MAX_TOKENS, "max_retries": 0}
    if route == MESSAGES:
        return ChatAnthropic(base_url=caller.url, **settings)
    settings |= {"use_responses_api": route == RESPONSES, "stream_usage": True}
    return ChatOpenAI(base_url=f"{caller.url}/v1", **settings, **more)


def ask(model, turns, stream):
    return functools.reduce(operator.add, model.stream(turns)) if stream else model.invoke(turns)


def usage(*answers):
    return [
        (it.usage_metadata["input_tokens"], it.usage_metadata["output_tokens"]) for it in answers
    ]


@every_api
@pytest.mark.parametrize(
    ("functions", "choice"),
    [([weather], "any"), ([capital, weather], "weather")],
    ids=["any", "named"],
)
def test_a_tool_call_and_its_second_turn(caller, route, stream, functions, choice):
    model, tools = chat_model(caller, route), [tool(function) for function in functions]
    forced = model.bind_tools(tools, tool_choice=choice, parallel_tool_calls=False)
    first = ask(forced, TURNS, stream)
    (call,) = first.tool_calls
    assert (call["name"], call["args"]) == ("weather", ARGUMENTS)

    second = ask(model.bind_tools(tools), [*TURNS, first, tools[-1].invoke(call)], stream)
    assert "sunny" in second.text
    assert caller.answered(route, 2) == usage(first, second)


@every_api
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(caller, route, method):
    model = chat_model(caller, route).with_structured_output(Place, method=method)
    assert model.invoke(TURNS) == Place(**ARGUMENTS)
    caller.answered(route, 1)


def test_a_conversation_goes_on_from_its_previous_response(caller, stream):
    model = chat_model(caller, RESPONSES, use_previous_response_id=True)
    turns = [("user", ASK)]
    turns += [ask(model, turns, stream), ("user", "And of Spain?")]
    by_id, in_full = ask(model, turns, stream), ask(chat_model(caller, RESPONSES), turns, stream)
    assert by_id.text == in_full.text != ""
    _, second, third = caller.answered(RESPONSES, 3)
    assert second == third


def embeddings(caller):
    url = f"{caller.url}/v1"
    return OpenAIEmbeddings(model="embedder", base_url=url, api_key=caller.key)


def test_embeddings_of_text(bert_caller):
    names = {"OpenAIEmbeddings": OpenAIEmbeddings}
    exec(manual.block(bert_caller, "reference/apis.md", "Lists", "python"), names)
    model = names["embeddings"]
    vectors = model.embed_documents(["a b b a", "b"])
    assert numpy.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert not numpy.allclose(*vectors)
    assert model.embed_query("b") == pytest.approx(vectors[1], abs=1e-3)


def test_openais_token_ids_are_refused_with_the_setting_that_helps(bert_caller, monkeypatch):
    # tiktoken would download its vocabulary. LiteLLM ships the file, and tiktoken checks its hash.
    shipped = "litellm/litellm_core_utils/tokenizers"
    folder = importlib.metadata.distribution("litellm").locate_file(shipped)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
    # The second has only ids that the model has too, for other words.
    for text in ("a b b a", "#"):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            embeddings(bert_caller).embed_documents([text])
