"""The guides' commands work, with the test model in place of theirs."""

import re

import pytest

from harness import MODEL, ROOT
from registries import registry

from .guide import follow, landmarks

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_can_be_followed(guide, tmp_path, store, model_file):
    home = store.copy_models(tmp_path / "home")
    (tmp_path / "model.gguf").symlink_to(model_file)
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    text = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", MODEL, guide.read_text())
    # `make test-cluster` installs the chart on a cluster.
    text = text.replace("$ helm install", "$ helm template")
    with registry(tmp_path / "registry") as own:
        steps = list(follow(text.replace("registry.example.com", own.host), home, tmp_path))
    assert steps
    for command, shown, output in steps:
        assert landmarks(shown) <= landmarks(output), f"{command}\n{output}"
