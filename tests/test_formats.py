"""Each folder in formats/ is a home as a release wrote it, and each archive an export.

None may ever be edited.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from harness import ROOT

FORMATS = ROOT / "tests/formats"
KEY = {"Authorization": "Bearer nm-" + "0" * 48}


@pytest.fixture
def old(home):
    """The first release's home. Only the place of its model is changed."""
    (home.path / "models").unlink()
    shutil.copytree(FORMATS / "v1", home.path, dirs_exist_ok=True)
    model = json.dumps(str(FORMATS / "tiny.gguf"))
    for path in home.path.rglob("*.json"):
        path.write_text(path.read_text().replace('"/srv/tiny.gguf"', model))
    return home


def test_the_first_releases_home_opens_whole(old):
    assert [(it["name"], it["bytes"]) for it in old.json("ls")] == [("tiny", 140448)]
    assert [(it["name"], it["key_env"]) for it in old.json("remote", "ls")] == [
        ("cloud", "CLOUD_KEY")
    ]
    (key,) = old.json("key", "ls")
    assert (key["targets"], key["rate"], key["tokens"]) == (["prod"], "60/min", "1M/day")
    (row,) = old.json("usage", "--by", "client,tag")
    assert (row["client"], row["tag"], row["input_tokens"]) == ("n8n", "nightly", 4)
    assert old.json("vm", "show", "prod")["fallback"] == "cloud"

    old.run("vm", "set", "prod", "--shares", "1")
    old.run("vm", "restore", "prod", "good", "--cold")
    assert old.json("vm", "show", "prod")["settings"]["shares"] == 3
    with old.serve("prod") as server:
        headers = KEY | {"Host": "llm.example.com"}
        answer = server.http.post("/v1/embeddings", json={"input": "a b"}, headers=headers)
        assert len(answer.json()["data"][0]["embedding"]) == 64
        assert server.status()["kernels"] == "engine"
        assert "`nearmetal vm set prod --kernels auto`" in server.logs()
        old.run("vm", "set", "prod", "--kernels", "auto")
        assert [row["kernels"] for row in old.json("ps")][-1] == "auto"
    # Once the gateway has stopped, the one file is the whole ledger.
    assert list(old.path.glob("ledger.sqlite-*")) == []
    assert old.json("usage", "--total")[0]["requests"] == 2
    assert old.json("plan", "tiny")["fits"]


def test_an_export_of_version_1_is_imported_whole(home):
    home.run("vm", "import", FORMATS / "search-v1.tar")
    settings = home.json("vm", "show", "search")["settings"]
    assert [settings[it] for it in ("ctx", "shares", "idle", "executor")] == [
        128,
        3,
        "7m",
        "private",
    ]
    assert settings["flags"] == ["--embd-normalize", "2"]
    assert (
        Path(home.json("vm", "show", "search")["model_path"]).read_bytes()
        == (FORMATS / "tiny.gguf").read_bytes()
    )


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("calibration.json", "plan"),
        ("config.toml", "serve --listen 127.0.0.1:0"),
        ("keys.json", "key add other"),
        ("ledger.sqlite", "usage"),
        ("models/records/*.json", "show tiny"),
        ("remotes.json", "remote add other --url http://127.0.0.1:9 --model m"),
        ("vms/prod/vm.json", "vm set prod --shares 2"),
        ("vms/prod/snapshots/good.snapshot", "vm restore prod good"),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(old, name, command):
    (path,) = old.path.glob(name)
    if path.suffix == ".sqlite":
        with contextlib.closing(sqlite3.connect(path)) as ledger:
            ledger.execute("PRAGMA user_version = 77")
    else:
        newer = path.read_bytes().replace(b"nearsnap\x01", b"nearsnap" + bytes([77]))
        newer = newer.replace(b'"version": 1', b'"version": 77')
        path.write_bytes(newer.replace(b"version = 1", b"version = 77"))
    before = path.read_bytes()
    error = old.run(*command.split(), status=1, timeout=30).stderr.rpartition("error: ")[2]
    assert path.name in error
    assert "77" in error.rpartition(path.name)[2]
    assert path.read_bytes() == before
