"""Real parts for the end-to-end tests: the release binary, the pinned engine and a pulled model."""

from pathlib import Path

import pytest

from harness import MODEL, Home, pinned_engine, share_builds

# `make test-hosts` and `make test-clients` run these.
collect_ignore = ["hosts", "real_clients"]
pytest_plugins = ["shipping"]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to `make test-slow`")


@pytest.fixture(scope="session")
def engine():
    return pinned_engine()


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return share_builds(tmp_path_factory.mktemp("My Cache, é"))


@pytest.fixture(scope="session")
def store(tmp_path_factory, cache):
    """A home into which the test model has been pulled from the hub, converted and quantised."""
    store = Home(tmp_path_factory.mktemp("My Models, é"), cache)
    store.run("pull", MODEL, timeout=900)
    return store


@pytest.fixture(scope="session")
def model_file(store):
    return Path(store.json("ls")[0]["path"])


@pytest.fixture(scope="session")
def new_home(tmp_path_factory, store):
    """Makes homes that hold the test model, each with room for a gateway of its own."""

    def new_home():
        home = Home(tmp_path_factory.mktemp("home é " + "x" * 100), store.cache)
        (home.path / "models").symlink_to(store.path / "models")
        return home

    return new_home


@pytest.fixture
def home(new_home):
    return new_home()


@pytest.fixture(scope="session")
def vm(new_home):
    """The test model in a real VM with default settings, for tests that leave it running."""
    with new_home().serve(MODEL) as server:
        yield server
