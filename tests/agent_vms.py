"""One gateway with the VMs that agents need. Each starts when a test first asks for it.

Tests import it before pytest loads it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import anthropic
import pytest

import ggufs
from harness import MODEL

TEMPLATES = {
    "qwen35": "Qwen3.5-4B",
    "gemma": "google-gemma-2-2b-it",
    "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
}


def template(name):
    """llama-server's flag for a template in its source. The test model's own has no tools."""
    return "--chat-template", (ggufs.engine_source() / f"models/templates/{name}.jinja").read_text()


@pytest.fixture(scope="session")
def agents(new_home, model_file):
    """The test model with Qwen 2.5's template, `embedder`, `reranker`, and the `TEMPLATES`."""
    home = new_home()
    ggufs.write_bert(home.path / "embedder.gguf", context=512, width=1024)
    ggufs.write_bert(home.path / "reranker.gguf", context=64, pooling=None, classifier=True)
    for name in ("embedder", "reranker"):
        home.run("vm", "create", name, "--model", home.path / f"{name}.gguf")
    quick = ("--model", model_file, "--driver", "process")
    for name, file in TEMPLATES.items():
        home.run("vm", "create", name, *quick, "--ctx", "512", "--", *template(file))
    with home.serve(
        MODEL, "--parallel", "4", "--", *template("Qwen-Qwen2.5-7B-Instruct")
    ) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        yield server
