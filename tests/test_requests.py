"""`requests`, on a ledger that a gateway is writing, and on one of the first release."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from harness import ROOT
from remote_mock import CHAT, ask, tagged

pytest_plugins = ["postgres", "remote_mock"]

ESCAPES = "a\x1b]0;title\x07b\nc\x9b\u202ed"


@contextlib.contextmanager
def answered(home, mock):
    """The home with a running gateway, which has answered 21 requests and then had two errors."""
    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    with home.serve("mock") as server:
        for number in range(21):
            server.http.post(CHAT, json=ask(), headers=tagged(str(number))).raise_for_status()
        for tag, body in [("refused", ask(model="none")), ("failed", ask(status=500, says="no"))]:
            server.http.post(CHAT, json=body, headers=tagged(tag) | {"X-Request-Id": "mine"})
        yield home


@pytest.fixture(scope="module")
def busy(either_home, mock):
    with answered(either_home(), mock) as home:
        yield home


@pytest.fixture(scope="module")
def busy_file(new_home, mock):
    with answered(new_home(), mock) as home:
        yield home


@pytest.fixture
def copy(busy_file, home):
    """A home with no gateway and a copy of that SQLite ledger, and a connection to the copy."""
    with (
        contextlib.closing(sqlite3.connect(busy_file.path / "ledger.sqlite")) as source,
        contextlib.closing(sqlite3.connect(home.path / "ledger.sqlite")) as ledger,
    ):
        source.backup(ledger)
        yield home, ledger


def tags(home, *args):
    return [row["tag"] for row in home.json("requests", *args)]


def test_the_latest_are_listed_and_filtered(busy):
    assert tags(busy) == [*map(str, range(3, 21)), "refused", "failed"]
    assert "latest 20; --limit" in busy.run("requests").stderr
    everything = busy.run("requests", "--limit", "23")
    assert (len(everything.stdout.splitlines()), everything.stderr) == (24, "")
    assert tags(busy, "--failed", "--since", "1h") == ["refused", "failed"]
    assert tags(busy, "--failed", "--client", "anonymous", "--limit", "1") == ["failed"]
    assert tags(busy, "--client", "nobody") == tags(busy, "--since", "2200-01-01") == []
    assert "year first" in busy.run("requests", "--since", "1/2/26", status=2).stderr
    assert "--limit" in busy.run("requests", "--limit", "0", status=2).stderr


def test_json_has_the_columns_of_the_view(copy):
    home, ledger = copy
    columns = [column[0] for column in ledger.execute("SELECT * FROM requests").description]
    assert list(home.json("requests")[0]) == columns


def test_an_id_shows_every_match_as_plain_text(copy):
    home, ledger = copy
    with ledger:
        fields = "id = 'same', error = ?1, cause = ?1, queue_us = 4000, start_us = 2500000"
        ledger.execute(f"UPDATE details SET {fields}", [ESCAPES])
    blocks = home.run("requests", "same").stdout.split("\n\n")
    assert len(blocks) == 23
    lines = {" ".join(line.split()) for line in blocks[-1].splitlines()}
    assert {"tag failed", "error ab cd", "cause ab cd", "queue 4 ms", "start 2.50 s"} <= lines
    for args in ([], ["same"], ["--json"]):
        assert home.run("requests", *args).stdout.replace("\n", "").isprintable()
    assert json.loads(home.run("requests", "--json").stdout)[0]["cause"] == ESCAPES

    assert 'no request with the id "other"' in home.run("requests", "other", status=1).stderr
    assert "filters" in home.run("requests", "same", "--client", "nobody", status=1).stderr


def test_the_gateway_records_ids_and_errors(busy):
    refused, failed = busy.json("requests", "mine")
    assert "model_not_found" in refused["error"]
    assert failed["error"]
    assert busy.json("requests")[0]["id"].startswith("req_")


def test_no_ledger_and_the_first_releases_ledger(home):
    assert home.json("requests") == []
    shutil.copy(ROOT / "tests/formats/v1/ledger.sqlite", home.path)
    (row,) = home.json("requests")
    assert (row["client"], row["tag"], row["id"], row["queue_ms"]) == ("n8n", "nightly", "", None)
