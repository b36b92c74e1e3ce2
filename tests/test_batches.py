"""Lists of prompts and inputs: answered whole, counted exactly, and stopped by a hang-up."""

import base64
import contextlib
import http.client
import json

import numpy
import openai
import pytest

from harness import NAME, QUESTION, wait_until
from remote_mock import CHAT, events, record, tagged

pytest_plugins = ["agent_vms"]

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


@contextlib.contextmanager
def sent(server, route, body, tag):
    """Sends a request, and hangs up without reading the answer."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    with contextlib.closing(connection):
        connection.request("POST", route, json.dumps(body), tagged(tag))
        yield


def vectors(server, **body):
    answer = server.http.post(EMBEDDINGS, json={"model": "embedder"} | body).json()
    assert [item["index"] for item in answer["data"]] == list(range(len(answer["data"]))), answer
    return [item["embedding"] for item in answer["data"]], answer["usage"]["prompt_tokens"]


@pytest.mark.slow
def test_the_largest_batches_of_real_clients_are_answered(agents):
    (one,), _ = vectors(agents, input="a b")
    pids = agents.status("embedder")["pids"]
    many, tokens = vectors(agents, input=["a b"] * 2048, encoding_format="float")
    assert (len(one), many == [one] * 2048, tokens) == (1024, True, 2048 * 4)
    # 1.2 MB, which is more than a guest takes at once.
    many, tokens = vectors(agents, input=["a b".ljust(8000)] * 150)
    assert (many == [one] * 150, tokens) == (True, 150 * 4)
    assert agents.status("embedder")["pids"] == pids


def test_dimensions_keep_the_first_numbers_at_length_one(agents):
    (whole,), _ = vectors(agents, input="a b")
    (short,), _ = vectors(agents, input="a b", dimensions=16)
    assert short == pytest.approx(whole[:16] / numpy.linalg.norm(whole[:16]), abs=1e-6)
    (packed,), _ = vectors(agents, input="a b", dimensions=16, encoding_format="base64")
    assert list(numpy.frombuffer(base64.b64decode(packed), "<f4")) == list(numpy.float32(short))
    with pytest.raises(openai.BadRequestError, match="dimensions must be at most 1024"):
        agents.openai.embeddings.create(model="embedder", input="a", dimensions=1025)


@pytest.mark.parametrize(
    "long", ["a " * 511, "a " * 600, "a " * 500_000, [2, *[4] * 600, 3]], ids=len
)
def test_an_input_past_the_context_is_named_or_cut(agents, long):
    body = {"model": "embedder", "input": ["a", long, "b"]}
    error = agents.http.post(EMBEDDINGS, json=body).json()["error"]
    assert (error["code"], error["message"][:9]) == ("context_length_exceeded", "input[1]:")
    cut, tokens = vectors(agents, **body, truncate=True)
    assert 505 <= tokens - 6 <= 512
    assert [cut[0], cut[2]] == vectors(agents, input=["a", "b"])[0]


def test_token_ids_must_be_the_models_own(agents):
    own = agents.http.post(
        "/tokenize", json={"model": "embedder", "content": "a b", "add_special": True}
    )
    assert vectors(agents, input=[own.json()["tokens"]]) == vectors(agents, input="a b")
    # The second could be its ids, but for the special tokens around them.
    for foreign in ([[15339, 1917]], [4, 5]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            agents.openai.embeddings.create(model="embedder", input=foreign)


def test_documents_are_ranked_across_pieces_and_returned_whole(agents):
    def rank(**body):
        return agents.http.post(RERANK, json={"model": "reranker", "query": "a"} | body).json()

    texts = ["a " * (number % 7) + "b " * (number // 7 + 1) for number in range(20)]
    alone = [rank(documents=[text])["results"][0]["relevance_score"] for text in texts]
    best = sorted(range(20), key=lambda index: -alone[index])[:18]
    assert rank(documents=texts, top_n=18, return_documents=True)["results"] == [
        {"index": it, "relevance_score": alone[it], "document": {"text": texts[it]}} for it in best
    ]
    tei = rank(texts=texts[:1], return_text=True)
    assert tei == [{"index": 0, "score": alone[0], "text": texts[0]}]

    long = "b " * 200
    assert rank(documents=["a", long])["error"]["code"] == "context_length_exceeded"
    for query in ("a", long):
        answer = rank(query=query, documents=[long], truncate=True, return_documents=True)
        assert answer["results"][0]["document"]["text"] == long
        assert 56 <= answer["usage"]["total_tokens"] <= 64


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_of_each_prompt_has_its_index_and_the_usage_is_their_sum(agents, stream):
    prompts, tag = ["1, 2, 3, 4, 5,", "11, 12, 13, 14, 15,"], f"choices {stream}"
    body = {"model": NAME, "prompt": prompts, "n": 5, "max_tokens": 2, "temperature": 0}
    body |= {"stream": stream, "stream_options": {"include_usage": True}}
    response = agents.http.post("/v1/completions", json=body, headers=tagged(tag))
    chunks = [json.loads(it) for it in events(response) if it != "[DONE]"] or [response.json()]
    texts = [""] * 10
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [" 6"] * 5 + [" 1"] * 5
    usage, row = chunks[-1]["usage"], record(agents.home, tag)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (14 + 19, 20)
    assert (row["input_tokens"], row["output_tokens"]) == (14 + 19, 20)


def test_the_choices_of_one_seed_differ_and_come_again(agents):
    def choices():
        answer = agents.openai.chat.completions.create(
            model=NAME,
            messages=QUESTION,
            n=3,
            seed=7,
            temperature=5,
            max_tokens=4,
            extra_body={"min_p": 0, "top_p": 1},
        )
        return [choice.message.content for choice in answer.choices]

    first = choices()
    assert (len(set(first)), choices()) == (3, first)


def test_a_stray_prompt_does_not_change_a_chats_count(agents):
    body = {"model": NAME, "messages": QUESTION, "max_tokens": 1}
    tokens = agents.http.post(CHAT, json=body).json()["usage"]["prompt_tokens"]
    agents.http.post(CHAT, json=body | {"prompt": ["", ""]}, headers=tagged("stray"))
    assert record(agents.home, "stray")["input_tokens"] == tokens > 0


@pytest.mark.parametrize(
    ("route", "body", "each"),
    [
        ("/v1/completions", {"model": NAME, "prompt": [[100] * 9] * 2000, "max_tokens": 1}, 9),
        (EMBEDDINGS, {"model": "embedder", "input": ["a b a"] * 8000}, 5),
    ],
    ids=["prompts", "inputs"],
)
def test_a_batch_lets_others_in_and_stops_when_its_sender_leaves(agents, route, body, each):
    def graphs():
        return agents.status(body["model"])["device"]["graphs_run"]

    one = {key: value[:1] if isinstance(value, list) else value for key, value in body.items()}
    agents.http.post(route, json=one)
    before = graphs()
    with sent(agents, route, body, route):
        wait_until(lambda: graphs() > before + 3, "the batch to begin")
        assert agents.http.post(route, json=one, headers=tagged(f"beside {route}")).is_success
    row, ran = record(agents.home, route), graphs() - before - 1
    assert (row["outcome"], ran < 1000) == ("cancelled", True)
    # A graph has one prompt, or an input in each of up to eight slots. The last prompt may have
    # been cancelled as it began.
    most = 8 * (ran + 1) if route == EMBEDDINGS else ran
    assert (ran - 1) * each <= row["input_tokens"] <= most * each
    assert record(agents.home, f"beside {route}")["input_tokens"] == each
    assert graphs() - before - 1 == ran


def test_a_hang_up_in_a_list_beside_anothers_is_charged_its_own(agents):
    def streamed(tag, prompt, tokens):
        body = {"model": NAME, "prompt": [prompt] * 5, "max_tokens": tokens, "ignore_eos": True}
        body |= {"stream": True, "timings_per_token": True}
        return agents.http.stream("POST", "/v1/completions", json=body, headers=tagged(tag))

    with streamed("other", [200] * 31, 4000) as other, streamed("last", [100] * 7, 20) as ours:
        theirs = events(other)
        next(theirs)
        next(it for it in events(ours) if json.loads(it)["choices"][0]["index"] == 4)
    ours, other = record(agents.home, "last"), record(agents.home, "other")
    assert (ours["input_tokens"], other["input_tokens"]) == (5 * 7, 31)
    assert 4 * 20 < ours["output_tokens"] <= 5 * 20


def test_a_long_prompt_is_not_charged_to_a_stream_beside_it(agents):
    def seconds():
        return agents.status(NAME)["device_seconds"]

    before = seconds()
    with sent(agents, "/v1/completions", {"prompt": "Hi", "ignore_eos": True}, "decoder"):
        wait_until(lambda: seconds() > before, "the stream to begin")
        prompts = agents.status(NAME)["device"]["prompt_ns"]
        body = {"prompt": list(range(300, 900)), "max_tokens": 1}
        agents.http.post("/v1/completions", json=body, headers=tagged("reader"))
        prompts = agents.status(NAME)["device"]["prompt_ns"] - prompts
    decoder, reader = record(agents.home, "decoder"), record(agents.home, "reader")
    assert reader["device_seconds"] >= 0.98 * prompts / 1e9 > 0
    total = decoder["device_seconds"] + reader["device_seconds"]
    assert total == pytest.approx(seconds() - before, rel=0.05)
