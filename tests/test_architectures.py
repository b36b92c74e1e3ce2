"""Other families of models run wholly on the device. Their weights are random, and small."""

import re
import subprocess
from pathlib import Path

import numpy
import pytest

from ggufs import write_bert
from harness import BINARY, ENGINE, MODEL, ROOT, wait_until

FAMILIES = ["llama", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "gemma4", "phi3", "gpt-oss"]
VERBOSE = ("--", "--verbosity", "4")


@pytest.fixture(scope="module")
def suites():
    command = [BINARY, "internal", "engine", "--conformance"]
    return Path(subprocess.check_output(command, text=True).strip())


def assert_all_on_the_device(server):
    assert server.status()["device"]["ops_declined"] == 0
    # The server writes its log from a separate thread, so the log may lag behind the answers.
    wait_until(lambda: "stop processing" in server.logs(), "the log of a request")
    # llama.cpp starts another split wherever it has to go back to the CPU.
    assert set(re.findall(r"graph.* splits = ([^,]*),", server.logs())) == {"1"}


@pytest.mark.slow
@pytest.mark.usefixtures("suites")
def test_a_quick_part_of_llama_cpps_own_suites(home):
    command = [ROOT / "scripts/conformance", BINARY, "quick"]
    assert "match on the device" in subprocess.check_output(command, env=home.env, text=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_model_leaves_no_op_to_the_guest(home, suites, tmp_path, family):
    generate = [suites / "test-llama-archs", "--seed", "1", "--arch", f"^{family}$", "-o", tmp_path]
    subprocess.run(generate, check=True, capture_output=True)
    path = home.path / "small.gguf"
    quantise = [suites / "llama-quantize", min(tmp_path.glob("*.gguf")), path, "Q4_K_M"]
    subprocess.run(quantise, check=True, capture_output=True)

    prompt = list(range(3, 40))
    with home.serve(path, "--driver", "native") as server:
        native = server.tokens(prompt, 16)
    with home.serve(path, "--driver", "process", *ENGINE) as server:
        assert server.tokens(prompt, 16) == native
    driver = "qemu" if family == "gpt-oss" else "process"
    with home.serve(path, "--driver", driver, *VERBOSE) as server:
        ours = server.tokens(prompt, 16)
        # Random weights give near ties, so the texts may part.
        assert ours[0][1] == pytest.approx(native[0][1], abs=0.01)
        longer = prompt + [token for token, _ in ours[:-1]]
        assert server.tokens(longer, 1, cache_prompt=False) == ours[-1:]
        assert_all_on_the_device(server)


def test_bert_embeds_as_it_does_natively(home):
    def embed(server):
        return server.openai.embeddings.create(model="bert", input="a b b a").data[0].embedding

    path = home.path / "bert.gguf"
    write_bert(path)
    with home.serve(path, "--driver", "native", "--", "--embeddings") as server:
        native = embed(server)
    assert numpy.linalg.norm(native) == pytest.approx(1)
    with home.serve(path, "--driver", "process", *ENGINE, "--", "--embeddings") as server:
        assert embed(server) == native
    with home.serve(path, "--driver", "process", *VERBOSE, "--embeddings") as server:
        assert embed(server) == pytest.approx(native, abs=1e-3)
        assert_all_on_the_device(server)


def test_sampling_on_the_device_gives_natives_seeded_text(home):
    texts = []
    for driver in ("native", "process"):
        with home.serve(MODEL, *ENGINE, "--driver", driver, "--", "--backend-sampling") as server:
            texts.append(server.greedy("Once upon a time", 32, temperature=0.8, seed=7))
            meter = server.status()["device"]
    assert texts[0] == texts[1]
    assert meter["ops_declined"] == 0
