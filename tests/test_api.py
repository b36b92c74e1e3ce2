"""The endpoint, on a real VM, through the official clients and plain HTTP."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import anthropic
import httpx
import openai
import pytest

from harness import MODEL, NAME, QUESTION, wait_until
from remote_mock import CHAT, events, record, tagged

pytest_plugins = ["remote_mock"]


def test_chat_streamed_and_not_give_the_same_sensible_answer(vm):
    ask = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 7}
    whole = vm.openai.chat.completions.create(**ask)
    assert "Paris" in whole.choices[0].message.content
    assert whole.model == NAME

    usage = {"include_usage": True}
    *chunks, last = vm.openai.chat.completions.create(**ask, stream=True, stream_options=usage)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == whole.choices[0].message.content
    assert len(pieces) > 5
    assert last.usage.completion_tokens == whole.usage.completion_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_streamed_and_not(vm):
    ask = {"model": NAME, "prompt": "1, 2, 3, 4, 5,", "temperature": 0, "max_tokens": 6}
    assert vm.openai.completions.create(**ask).choices[0].text == " 6, 7,"
    chunks = vm.openai.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 6, 7,"


def test_models_are_listed_and_found_by_name(vm):
    assert [model.id for model in vm.openai.models.list()] == [NAME]
    for name in (NAME, quote(NAME, safe=""), MODEL.lower()):
        assert vm.http.get(f"/v1/models/{name}").json()["id"] == NAME
    with pytest.raises(openai.NotFoundError, match="no model"):
        vm.openai.models.retrieve("nobody/nothing")


def test_a_caller_cannot_name_a_file_of_the_host(vm, model_file):
    assert vm.complete("Hi", 1, model=str(model_file)).status_code == 404


def test_the_printed_curl_line_works(vm):
    line = wait_until(lambda: re.search(r"^  (curl .*)$", vm.log.read_text(), re.M), "curl")[1]
    assert '"object":"chat.completion"' in subprocess.check_output(line, shell=True, text=True)


def test_the_engines_refusal_of_a_stream_keeps_its_status_and_message(vm):
    messages = [{"role": "user", "content": "word " * 60_000}]
    with pytest.raises(openai.BadRequestError, match="context size") as refusal:
        vm.openai.chat.completions.create(model=NAME, messages=messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    claude = anthropic.Anthropic(base_url=vm.url, api_key="none", max_retries=0)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(
            model=NAME, messages=[{"role": "user", "content": "word " * 9_000}], max_tokens=1
        )


def counts(row):
    return row["input_tokens"], row["cached_tokens"], row["output_tokens"]


def test_a_stream_without_usage_is_counted_all_the_same(vm):
    ask = {"model": NAME, "messages": QUESTION, "temperature": 0, "max_tokens": 3}
    usage = vm.openai.chat.completions.create(**ask, extra_headers=tagged("whole")).usage
    chunks = vm.openai.chat.completions.create(**ask, stream=True, extra_headers=tagged("bare"))
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)

    whole, bare = record(vm.home, "whole"), record(vm.home, "bare")
    assert counts(whole) == (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, 3)
    assert counts(bare) == (usage.prompt_tokens, usage.prompt_tokens - 1, 3)
    for row in (whole, bare):
        assert (row["vm"], row["model"], row["route"], row["outcome"]) == (NAME, NAME, CHAT, "ok")
        assert 0 < row["first_token_ms"] < row["duration_ms"]
        assert 0 < row["device_seconds"] * 1000 < row["duration_ms"]


def test_responses_streamed_and_not(vm):
    ask = {"model": NAME, "input": QUESTION[0]["content"], "temperature": 0, "max_output_tokens": 7}
    whole = vm.openai.responses.create(**ask, extra_headers=tagged("responses"))
    *_, last = vm.openai.responses.create(**ask, stream=True, extra_headers=tagged("events"))
    for response, tag in [(whole, "responses"), (last.response, "events")]:
        assert "Paris" in response.output_text
        usage = response.usage
        cached = usage.input_tokens_details.cached_tokens
        assert counts(record(vm.home, tag)) == (usage.input_tokens, cached, 7)


def test_anthropics_messages_streamed_and_not(vm):
    claude = anthropic.Anthropic(base_url=vm.url, api_key="none", max_retries=0)
    ask = {"model": NAME, "messages": QUESTION}
    tokens = claude.messages.count_tokens(**ask).input_tokens
    ask |= {"max_tokens": 7, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**ask, extra_headers=tagged("messages"))
    with claude.messages.stream(**ask, extra_headers=tagged("blocks")) as stream:
        streamed = stream.get_final_message()
    for message, tag in [(whole, "messages"), (streamed, "blocks")]:
        assert "Paris" in message.content[0].text
        assert counts(record(vm.home, tag)) == (tokens, message.usage.cache_read_input_tokens, 7)

    assert [model.id for model in claude.models.list()] == [NAME]
    ask["messages"] = [{"role": "user", "content": "word " * 9000}]
    with pytest.raises(anthropic.BadRequestError, match="context size") as refusal:
        claude.messages.create(**ask, stream=True)
    assert refusal.value.body["type"] == "error"


def test_llama_servers_own_routes(vm):
    tokens = vm.http.post("/tokenize", json={"content": "1, 2, 3, 4, 5,"}).json()["tokens"]
    body = {"prompt": tokens, "n_predict": 6, "temperature": 0}
    assert vm.http.post("/completion", json=body).json()["content"] == " 6, 7,"
    stream = vm.http.post("/completion", json=body | {"stream": True}, headers=tagged("own"))
    assert "".join(json.loads(data)["content"] for data in events(stream)) == " 6, 7,"
    assert counts(record(vm.home, "own")) == (len(tokens), len(tokens) - 1, 6)
    body |= {"response_fields": ["content"]}
    picked = vm.http.post("/completion", json=body, headers=tagged("picked"))
    assert (picked.json(), record(vm.home, "picked")["output_tokens"]) == ({"content": " 6, 7,"}, 6)


@pytest.mark.parametrize("stream", [False, True])
def test_every_prompt_of_a_list_is_counted(vm, stream):
    prompts = ["One", "One, two, three", [100] * 7]
    each = [vm.complete(prompt, 1).json()["usage"]["prompt_tokens"] for prompt in prompts]
    body = {"prompt": prompts, "max_tokens": 2, "ignore_eos": True, "stream": stream}
    vm.http.post("/v1/completions", json=body, headers=tagged(f"list {stream}"))
    row = record(vm.home, f"list {stream}")
    assert (row["input_tokens"], row["output_tokens"]) == (sum(each), 6)


def test_an_answer_keeps_to_its_json_schema(vm):
    cities = {"city": {"enum": ["Paris", "Rome"]}}
    schema = {"properties": cities, "required": ["city"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    answer = vm.openai.chat.completions.create(
        model=NAME, messages=QUESTION, response_format=shape, temperature=0
    )
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("file:///notes.png", "opens no file"),
        ("http://images.invalid/a.png", "fetches no URL"),
        ("data:image/png;base64,AAAA", "takes only text"),
    ],
)
def test_images_that_a_vm_cannot_take_never_reach_it(vm, url, words):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    with pytest.raises(openai.BadRequestError, match=words):
        vm.openai.chat.completions.create(
            model=NAME, messages=[{"role": "user", "content": content}]
        )


@pytest.mark.slow
def test_the_largest_requests_do_not_bring_the_guest_down(vm):
    def send(fields):
        return vm.http.post(CHAT, json={"messages": QUESTION, "max_tokens": 1} | fields).status_code

    def objects(size):
        """A template ignores these, but the guest parses them."""
        return {"messages": [QUESTION[0] | {"unused": [{}] * (size // len("{},") - 100)}]}

    pids, limit = vm.status()["pids"], 2**20 + 16 * 8192
    digits = {"messages": [{"role": "user", "content": "1" * 16 * 8192}]}
    # Eight requests exhaust the guest if the server's threads keep the memory that they used.
    # Three of the largest at once are within a key's memory.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(send, [objects(limit)] * 4 + [digits] * 4)) == [200] * 4 + [400] * 4
    assert send(objects(limit + 400)) == 413
    assert vm.status()["pids"] == pids


def graphs(server):
    return server.status()["device"]["graphs_run"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_work_and_what_was_done_is_counted(vm, stream):
    before, tag = graphs(vm), f"leaves {stream}"
    body = {"prompt": [100] * 9, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    request = {"url": "/v1/completions", "json": body, "headers": tagged(tag)}
    if stream:
        with vm.http.stream("POST", **request) as response:
            assert len(list(zip(range(5), events(response), strict=False))) == 5
    else:
        with pytest.raises(httpx.ReadTimeout):
            vm.http.post(**request, timeout=1)
    row, made = record(vm.home, tag), graphs(vm) - before
    assert (row["outcome"], row["input_tokens"]) == ("cancelled", 9)
    assert (
        max(made - 10, 5 if stream else 1)
        <= row["output_tokens"]
        <= made
        < (30 if stream else 1000)
    )
    # No graph runs for it any more.
    vm.greedy([100], 1)
    assert graphs(vm) - before == made + 1


def test_a_client_that_leaves_the_queue_costs_nothing(vm):
    with contextlib.ExitStack() as streams:
        for _ in range(vm.status()["parallel"]):
            streams.enter_context(vm.endless_stream())
        with pytest.raises(httpx.ReadTimeout):
            vm.http.post(
                "/v1/completions", json={"prompt": "Hi"}, headers=tagged("queued"), timeout=0.5
            )
    row = record(vm.home, "queued")
    assert (row["outcome"], counts(row), row["device_seconds"]) == ("cancelled", (0, 0, 0), None)
    wait_until(lambda: vm.status()["active"] + vm.status()["queued"] == 0, "the VM to be free")


def test_many_requests_at_once_each_get_their_own_answer(home):
    def count_from(start):
        prompt = "".join(f"{number}, " for number in range(start, start + 6)).strip()
        return server.greedy(prompt, 3)

    starts = range(11, 35)
    with home.serve(MODEL, "--parallel", "4") as server, ThreadPoolExecutor(len(starts)) as pool:
        assert list(pool.map(count_from, starts)) == [f" {start + 6}" for start in starts]


def test_each_request_has_the_whole_context_that_was_asked_for(home):
    with home.serve(MODEL, "--driver", "process", "--ctx", "512", "--parallel", "4") as server:
        assert server.complete([100] * 400, 1).json()["usage"]["prompt_tokens"] == 400
        assert server.complete([100] * 600, 1).status_code == 400
