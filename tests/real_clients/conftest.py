from pathlib import Path

import pytest

from ggufs import write_bert
from harness import Home

from .common import STORE, Caller, serve


def pytest_configure():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes:
        raise pytest.UsageError("these tests must have no network: run `make test-clients`")


@pytest.fixture(scope="session")
def store(cache):
    return Home(STORE, cache)


@pytest.fixture(scope="session")
def gateway(new_home):
    with serve(new_home(), "Qwen-Qwen2.5-7B-Instruct.jinja") as server:
        yield server


@pytest.fixture
def caller(gateway):
    return Caller(gateway)


@pytest.fixture(scope="session")
def berts(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("berts")
    home = Home(folder / "home", cache)
    write_bert(folder / "embedder.gguf")
    write_bert(folder / "reranker.gguf", pooling=None, classifier=True)
    for path in folder.glob("*.gguf"):
        home.run("pull", path)
    with home.serve("embedder", "reranker") as server:
        yield server


@pytest.fixture
def bert_caller(berts):
    return Caller(berts)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
