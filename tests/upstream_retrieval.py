"""Real VMs against sentence-transformers. It needs PyTorch, so only check-retrieval runs it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest

from harness import Home
from retrieval_texts import DOCUMENTS, LONG, QUERIES

REFERENCE = Path(__file__).with_name("sentence_transformers_reference.py")
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    # These were not trained to embed, and stand for their architectures and tokenizers.
    "google-bert/bert-base-cased",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
]
# Saves a model with a classifier of random weights.
ADD_CLASSIFIER = """
import sys, torch, transformers as it
torch.manual_seed(1)
name, folder = sys.argv[1:]
options = {"num_labels": 1, "num_hidden_layers": 2, "initializer_range": 0.2}
it.AutoModelForSequenceClassification.from_pretrained(name, **options).save_pretrained(folder)
it.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
"""


@pytest.fixture
def home(tmp_path, cache):
    yield Home(tmp_path, cache)
    shutil.rmtree(tmp_path)


def reference(**request):
    command = [os.environ["TORCH_PYTHON"], REFERENCE]
    return numpy.array(
        json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))
    )


def documents_for(name):
    """RoBERTa's texts are tokenised by the engine, and so cut a few tokens short."""
    return DOCUMENTS if name == "FacebookAI/roberta-base" else DOCUMENTS + LONG


def unit(vectors):
    return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)


def assert_same_ranking(ours, theirs, tie):
    """Each row has a query's scores. Two that differ by less than `tie` may be in either order."""
    ahead = theirs[:, :, None] - theirs[:, None, :]
    swapped = (ahead > 0) & (ours[:, :, None] <= ours[:, None, :])
    widest = ahead[swapped].max(initial=0)
    print(f"{swapped.sum()} of {(ahead > 0).sum()} pairs swapped, at most {widest:.1e} apart")
    assert widest < tie


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder(home, name):
    texts = QUERIES + documents_for(name)
    theirs = reference(model=name, texts=texts)
    home.run("pull", name, timeout=1800)
    with home.serve(name) as server:

        def embed(**more):
            body = {"model": name, "input": texts, "truncate": True} | more
            answer = server.http.post("/v1/embeddings", json=body).json()
            return numpy.array([item["embedding"] for item in answer["data"]])

        ours = embed()
        lengths = numpy.linalg.norm(theirs, axis=1)
        if not numpy.allclose(lengths, 1):
            raw = numpy.linalg.norm(embed(embd_normalize=-1), axis=1)
            assert raw == pytest.approx(lengths, rel=0.01)
        assert server.status()["device"]["ops_declined"] == 0

    theirs, count = unit(theirs), len(QUERIES)
    cosines = (ours * theirs).sum(axis=1)
    print(f"\n{name}: least cosine {cosines.min():.6f}")
    assert [text for text, it in zip(texts, cosines, strict=True) if it < 0.999] == []
    assert_same_ranking(*(it[:count] @ it[count:].T for it in (ours, theirs)), tie=1e-3)


def assert_ranks_alike(home, source, queries, documents, tolerance):
    pairs = [(query, document) for query in queries for document in documents]
    theirs = reference(model=str(source), pairs=pairs).reshape(len(queries), -1)
    home.run("pull", source, "--as", "reranker", timeout=1800)
    ours = numpy.zeros_like(theirs)
    with home.serve("reranker") as server:
        for row, query in zip(ours, queries, strict=True):
            body = {"query": query, "documents": documents, "truncate": True}
            for result in server.http.post("/v1/rerank", json=body).json()["results"]:
                row[result["index"]] = result["relevance_score"]

    error = abs(ours - theirs).max()
    print(f"\n{source}: scores of {theirs.min():.1f} to {theirs.max():.1f} are within {error:.3f}")
    assert error < tolerance
    assert_same_ranking(ours, theirs, tie=tolerance)


def test_a_cross_encoder(home):
    assert_ranks_alike(
        home, "cross-encoder/ms-marco-MiniLM-L6-v2", [*QUERIES, LONG[0]], DOCUMENTS + LONG, 0.04
    )


@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"])
def test_a_cross_encoder_with_a_generated_head(home, name):
    folder = home.path / "generated"
    subprocess.run([os.environ["TORCH_PYTHON"], "-c", ADD_CLASSIFIER, name, folder], check=True)
    assert_ranks_alike(home, folder, QUERIES[2:5], documents_for(name), 0.005)
