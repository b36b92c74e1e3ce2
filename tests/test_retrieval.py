"""Embedders and rerankers from the hub, against what can be known of them without PyTorch."""

import json
import re
import subprocess

import huggingface_hub
import numpy
import openai
import pytest
import tokenizers

import checkpoints
import ggufs
from harness import MODEL, Home, wait_until
from retrieval_texts import DOCUMENTS, LONG, QUERIES

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NOTES = [
    "The office plants are watered on Fridays.",
    "Guests must sign in at the front desk.",
    "The wifi password is pineapple.",
    "The wifi router is in the cupboard, and is restarted each night.",
    "Invoices are paid at the end of the month.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, store):
    home = store.copy_models(tmp_path_factory.mktemp("retrieval"))
    for name in (EMBEDDER, RERANKER):
        home.run("pull", name, timeout=900)
    home.env["HF_ENDPOINT"] = "http://127.0.0.1:1"
    with home.serve() as server:
        yield server


def embed(server, texts, model=EMBEDDER, **more):
    answer = server.openai.embeddings.create(model=model, input=texts, extra_body=more)
    return numpy.array([item.embedding for item in answer.data])


def rerank(server, query, documents):
    body = {"model": RERANKER, "query": query, "documents": documents}
    return server.openai.post("/rerank", body=body, cast_to=object)["results"]


@pytest.mark.slow
def test_a_question_is_answered_from_the_note_that_is_retrieved(server):
    question = "What is the wifi password?"
    similarity = embed(server, NOTES) @ embed(server, [question])[0]
    nearest = [NOTES[index] for index in similarity.argsort()[-2:]]
    assert sorted(nearest) == NOTES[2:4]
    best = nearest[rerank(server, question, nearest)[0]["index"]]
    answer = server.openai.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"{best}\n\n{question}"}],
        temperature=0,
        max_tokens=20,
    )
    assert "pineapple" in answer.choices[0].message.content
    for name in (EMBEDDER, RERANKER):
        status = server.status(f"{name}:F16")
        assert (status["driver"], status["device"]["ops_declined"]) == ("qemu", 0)


@pytest.mark.parametrize(
    ("targets", "key"), [((), "choices"), ((EMBEDDER,), "data"), ((RERANKER,), "results")]
)
def test_the_request_that_serve_suggests_suits_the_model(server, tmp_path, targets, key):
    home = Home(tmp_path, server.home.cache)
    (tmp_path / "models").symlink_to(server.home.path / "models")
    with home.serve(*targets, "--driver", "process") as own:
        curl = wait_until(lambda: re.search(r"curl .*\n", own.log.read_text()), "the suggestion")
        assert key in json.loads(subprocess.check_output(curl[0], shell=True))


def test_a_cross_encoder_gives_the_scores_on_its_model_card(server):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    results = rerank(server, "How many people live in Berlin?", documents)
    assert [it["relevance_score"] for it in results] == pytest.approx([8.607, -4.320], abs=0.03)


def test_a_result_does_not_depend_on_the_texts_beside_it(server):
    texts = DOCUMENTS[:12]
    assert (embed(server, texts) == [embed(server, [text])[0] for text in texts]).all()
    together = {it["index"]: it["relevance_score"] for it in rerank(server, "Paris", texts)}
    alone = [rerank(server, "Paris", [text])[0]["relevance_score"] for text in texts]
    assert together == dict(enumerate(alone))


def test_every_shape_of_text_is_tokenised_alike(server):
    def send(route, **body):
        return server.http.post(route, json=body).json()

    shapes = ["서울 café", {"prompt_string": "서울 café"}]
    shapes.append({"content": [{"type": "text", "text": it} for it in ("서울", " café")]})
    first, *others = send("/v1/embeddings", model=EMBEDDER, input=shapes)["data"]
    assert [it["embedding"] for it in others] == [first["embedding"]] * 2
    first, second = rerank(server, "서울", ["서울 café", {"text": ["서울", " café"]}])
    assert first["relevance_score"] == second["relevance_score"]
    shown = send("/tokenize", model=EMBEDDER, content=["Cafés", 102], with_pieces=True)
    assert [it["piece"] for it in shown["tokens"]] == [" cafes", "[SEP]"]

    image = {"text": "a", "image": "AAAA"}
    refusal = send("/v1/rerank", model=RERANKER, query="a", documents=[image])
    assert "takes only text" in refusal["error"]["message"]
    refusal = send("/v1/embeddings", model=EMBEDDER, input=["a " * 100_000, 102])
    assert refusal["error"]["code"] == "context_length_exceeded"


def assert_tokenises(server, model, file, longest):
    theirs = tokenizers.Tokenizer.from_file(str(file))
    theirs.no_padding()
    theirs.no_truncation()
    for text in QUERIES + DOCUMENTS:
        body = {"model": model, "content": text, "add_special": True}
        assert server.http.post("/tokenize", json=body).json()["tokens"] == theirs.encode(text).ids

    with pytest.raises(openai.BadRequestError, match=rf"input\[1\].*\({longest} tokens\)"):
        embed(server, ["short", LONG[1]], model)
    theirs.enable_truncation(longest)
    cut = embed(server, [theirs.encode(LONG[1]).ids], model)
    assert (embed(server, LONG[1:], model, truncate=True) == cut).all()


def test_word_pieces_are_hugging_faces_in_every_script(server):
    file = huggingface_hub.hf_hub_download(EMBEDDER, "tokenizer.json")
    assert_tokenises(server, EMBEDDER, file, 256)


def test_a_folder_converts_with_xlm_robertas_tokenizer(server, tmp_path):
    home, folder = server.home, tmp_path / "tuned"
    checkpoints.write_xlm_roberta(folder, positions=66)
    file = huggingface_hub.hf_hub_download(MULTILINGUAL, "tokenizer.json", local_dir=folder)
    refused = home.run("vm", "create", "quick", "--model", folder, status=1)
    assert f"nearmetal pull {folder}" in refused.stderr
    home.run("pull", folder)
    home.run("vm", "create", "quick", "--model", "tuned", "--driver", "process")
    assert_tokenises(server, "quick", file, 64)


def test_bench_compares_texts_a_second(home, tmp_path):
    ggufs.write_bert(tmp_path / "reranker.gguf", pooling=None, classifier=True)
    report = home.json("bench", tmp_path / "reranker.gguf", "--driver", "process", "--rounds", "2")
    assert "--reranking" in report["conditions"]["native_command"]
    assert [part["texts_per_request"] for part in report["parts"]] == [1, 64, 8]
    for part in report["parts"]:
        medians = [numpy.median(part["samples"][side]) for side in ("vm", "native")]
        assert part["share"] == pytest.approx(medians[0] / medians[1])
