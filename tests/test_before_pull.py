"""What is known before a download: a plan, whether a model fits, and which is the default."""

import socket

import pytest

import checkpoints
import ggufs
import mock_hub
from harness import MODEL, Home

IDEAL = ["--bandwidth", "100GB/s", "--memory", "8GiB"]
LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "360M"))


@pytest.fixture
def empty(tmp_path, cache):
    return Home(tmp_path / "home é", cache)


@pytest.fixture
def hub(empty, tmp_path):
    """The hub of `empty`. Tiny stand-ins have the names of the default models."""
    for name, context in ((LARGE, 128), (SMALL, 64)):
        (tmp_path / "hub" / name).mkdir(parents=True)
        ggufs.write_bert(tmp_path / "hub" / name / "m-F32.gguf", context)
    with mock_hub.hub(tmp_path / "hub") as hub:
        empty.env["HF_ENDPOINT"] = hub.url
        yield hub


@pytest.fixture
def offline():
    """An environment whose hub refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


def limit_memory(home):
    home.path.mkdir(exist_ok=True)
    (home.path / "config.toml").write_text("memory_limit = '10 MB'")


def assert_agree(before, after):
    assert after["pull"] is None
    for key in ("model", "quantization", "fits", "ctx", "parallel", "kv_bytes", "guest_bytes"):
        assert before[key] == after[key], key
    for key in ("weights_bytes", "host_bytes", "bytes_per_token", "decode_tok_s"):
        assert before[key] == pytest.approx(after[key], rel=0.01), key


def test_a_plan_from_the_hub_is_the_plan_after_the_pull(empty, store):
    before = empty.json("plan", MODEL, *IDEAL)
    assert not empty.path.exists()
    assert before["pull"]["download_bytes"] == 269_060_552
    assert_agree(before, store.json("plan", MODEL, *IDEAL))


def test_a_plan_foresees_another_quantisation_of_experts(empty, hub):
    checkpoints.ALL["Mixtral"].write(empty, hub.root / "Org/Experts")
    name = "Org/Experts:Q5_1"
    assert "A pull would download" in empty.run("plan", name, *IDEAL).stdout
    before = empty.json("plan", name, *IDEAL)
    empty.run("pull", name)
    assert_agree(before, empty.json("plan", name, *IDEAL))


def test_a_plan_without_a_network_names_the_other_way(empty, offline):
    assert "--model-size" in empty.run("plan", "Org/Model", env=offline, status=1).stderr


@pytest.mark.usefixtures("hub")
def test_a_pull_warns_first_if_the_model_will_not_fit(empty):
    assert "will not fit" not in empty.run("pull", SMALL).stderr
    limit_memory(empty)
    said = empty.run("pull", LARGE).stderr
    assert f"{LARGE}:F32 will not fit: it needs" in said
    assert said.index("memory_limit in config.toml is 10") < said.index("Downloading")
    assert "will not fit" not in empty.run("pull", LARGE).stderr


def default_model(home, env=None):
    return home.run("internal", "default-model", env=env).stdout.strip()


@pytest.mark.usefixtures("hub")
def test_the_default_is_the_larger_model_where_it_fits(empty, offline):
    empty.run("vm", "create", "first")
    assert [model["name"] for model in empty.json("ls")] == [f"{LARGE}:F32"]
    assert default_model(empty, offline) == LARGE
    limit_memory(empty)
    assert default_model(empty, offline) == SMALL
    empty.run("vm", "rm", "first")
    empty.run("rm", f"{LARGE}:F32")
    said = empty.run("vm", "create", "second").stderr
    assert f"not the better {LARGE}: it needs" in said
    assert [model["name"] for model in empty.json("ls")] == [f"{SMALL}:F32"]


def test_a_stored_small_default_needs_no_network(empty, hub, offline):
    (hub.root / LARGE).rename(hub.root / "gone")
    empty.run("pull", default_model(empty))
    done = empty.run("internal", "default-model", env=offline)
    assert done.stdout == f"{SMALL}\n"
    assert f"nearmetal pull {LARGE}" in done.stderr
