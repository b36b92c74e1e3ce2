"""Split models, projectors, embedders and rerankers are served with no flag from the user."""

import base64
import struct

import numpy
import pytest

import ggufs
import mock_hub
from harness import ENGINE, MODEL, Home

PROMPT = "Once upon a time"
SMOL_WIDTH = 576


@pytest.fixture(scope="module")
def repository(tmp_path_factory, model_file):
    """The test model in three shards in a subfolder, and a projector for it."""
    folder = tmp_path_factory.mktemp("hub") / "Org/Vision"
    (folder / "Q4_K_M").mkdir(parents=True)
    ggufs.split(model_file, folder / "Q4_K_M/m-Q4_K_M.gguf", 3)
    ggufs.write_projector(folder / "mmproj-F32.gguf", SMOL_WIDTH)
    return folder


def picture(colour, side):
    """A BMP of one colour, as a part of a message."""
    pixels = bytes(colour) * side * side
    head = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, side, side, 1, 24)
    url = "data:image/bmp;base64," + base64.b64encode(head + pixels).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def look_at(server, colour, side):
    parts = [picture(colour, side), {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": parts}]
    answer = server.openai.chat.completions.create(
        model="vision",
        messages=messages,
        max_tokens=2,
        temperature=0,
        logprobs=True,
        # Otherwise one driver would take up the prompt that another has saved, and encode no image.
        extra_body={"cache_prompt": False},
    )
    assert answer.usage.prompt_tokens_details.cached_tokens == 0
    return [(token.token, token.logprob) for token in answer.choices[0].logprobs.content]


@pytest.mark.slow
def test_shards_and_a_projector_reach_every_driver(home, repository, tmp_path):
    with home.serve(MODEL, "--driver", "native") as server:
        whole = server.tokens(PROMPT, 8)

    home = Home(tmp_path / "My Models, é", home.cache)
    model = mock_hub.pull(home, repository.parents[1], "Org/Vision", "--as", "vision")
    assert model["bytes"] == sum(path.stat().st_size for path in repository.rglob("*.gguf"))
    seen = []
    for driver in ("native", "process", "qemu"):
        with home.serve("vision", *ENGINE, "--driver", driver) as server:
            assert server.tokens(PROMPT, 8) == whole, driver
            # The second image is 12 MB.
            seen.append([look_at(server, (255, 0, 0), 32), look_at(server, (0, 0, 255), 2000)])
            assert driver == "native" or server.status()["device"]["ops_declined"] == 0
    assert seen[0][0] != seen[0][1]
    assert seen[0] == seen[1] == seen[2]


def test_a_missing_shard_is_named_before_any_vm_boots(home, repository, tmp_path):
    first, second, third = sorted(repository.glob("Q4_K_M/*"))
    for shard in (first, third):
        (tmp_path / shard.name).symlink_to(shard)
    # Without a PATH there is no QEMU, which would be the complaint if it came to that.
    error = home.run("run", tmp_path / first.name, "Hi", env={"PATH": ""}, status=1).stderr
    assert f"{tmp_path / second.name} is missing" in error


def test_embedders_and_rerankers_take_their_whole_context(cache, tmp_path):
    home = Home(tmp_path, cache)
    ggufs.write_bert(tmp_path / "embedder.gguf", context=1024, pooling=None)
    ggufs.write_bert(tmp_path / "reranker.gguf", context=1024, pooling=None, classifier=True)
    for path in tmp_path.glob("*.gguf"):
        home.run("pull", path)
    assert [model["task"] for model in home.json("ls")] == ["embedding", "reranking"]

    # Longer than llama-server's own batch of 512 tokens.
    texts = ["a b " * 450, "b"]
    with home.serve("embedder", "reranker") as server:
        answer = server.openai.embeddings.create(model="embedder", input=texts)
        assert answer.usage.prompt_tokens == 902 + 3
        vectors = numpy.array([item.embedding for item in answer.data])
        assert numpy.linalg.norm(vectors, axis=1) == pytest.approx(1)
        assert not numpy.allclose(*vectors)

        request = {"model": "reranker", "query": "a", "documents": texts}
        results = server.http.post("/v1/rerank", json=request).json()["results"]
        assert len({result["relevance_score"] for result in results}) == 2
