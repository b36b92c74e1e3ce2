"""`key` and `usage`, on their own and beside a running gateway."""

import csv
import io
import re

import pytest

from clients import add_key, broken_ledger, chat
from harness import MODEL, NAME, wait_until

pytest_plugins = ["postgres"]

PRICES = ["--input-price", "1000/1k", "--output-price", "$2000/1k"]
TRICKY = ["=1+1", "@SUM(A1)", "007", "1e5", "TRUE", "MAR1", "9:30 pm", "#N/A", 'a,"b" é', "n8n"]


@pytest.fixture(scope="module")
def used(either_home):
    """A home whose gateway was killed right after its last answer, and those answers' usage."""
    home, answers = either_home(), {}
    keys = {name: add_key(home, name) for name in TRICKY}
    with home.serve(MODEL, "--driver", "process") as server:
        for name, key in keys.items():
            answers[name] = chat(server, key, tag="-tag").json()["usage"]
        server.process.kill()
    return home, answers


def test_finished_requests_survive_kill_9_without_their_prompts(used):
    home, answers = used
    rows = home.json("usage", "--by", "client")
    assert [row["client"] for row in rows] == sorted(TRICKY)
    for row in rows:
        assert (row["requests"], row["output_tokens"]) == (1, 3)
        assert row["input_tokens"] == answers[row["client"]]["prompt_tokens"]
        assert row["first_token_p50_ms"] == row["first_token_p95_ms"] > 0
        assert row["device_seconds"] > 0
    stored = b"".join(file.read_bytes() for file in home.path.glob("ledger*"))
    stored += home.run("requests", "--json").stdout.encode()
    assert b"-tag" in stored
    assert b"France" not in stored


def test_usage_is_grouped_and_filtered(used):
    home, _ = used
    (row,) = home.json("usage", "--by", "tag,vm,model", "--since", "1h", "--client", "007")
    assert (row["tag"], row["vm"], row["model"], row["requests"]) == ("-tag", NAME, NAME, 1)
    day = home.json("usage", "--by", "day")[0]["day"]
    assert home.json("usage", "--total", "--since", day)[0]["requests"] == len(TRICKY)
    assert home.json("usage", "--until", day) == []


def test_names_stay_text_in_a_spreadsheet(used):
    home, _ = used
    text = home.run("usage", "--csv", "--by", "client,tag,day", *PRICES).stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    expected = {f"'{name}" for name in TRICKY[:-2]} | set(TRICKY[-2:])
    assert {row["client"] for row in rows} == expected
    assert list(rows[0]) == list(home.json("usage", "--by", "client,tag,day", *PRICES)[0])
    assert (rows[0]["tag"], rows[0]["output_tokens"]) == ("'-tag", "3")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", rows[0]["day"])


def test_prices_give_the_saving(used):
    home, answers = used
    cloud = sum(answer["prompt_tokens"] + 2 * 3 for answer in answers.values())
    table = home.run("usage", *PRICES, "--local-cost", "38").stdout
    assert re.search(rf"^TOTAL .* {cloud}\.00$", table, re.MULTILINE)
    assert re.search(rf"^Saving +{cloud - 38}\.00$", table, re.MULTILINE)
    rows = home.json("usage", *PRICES, "--local-cost", "38")
    assert sum(row["saving"] for row in rows) == pytest.approx(cloud - 38)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("usage --input-price 2.50", "2.50/1M"),
        ("usage --local-cost 38", "--input-price"),
        ("usage --since 01/02/2026", "year first"),
        ("usage --since 2026-03-01 --until 2026-03-01", "exclusive"),
        ("usage --by colour", "client, tag"),
        ("key add a --rate 60", "60/min"),
        ("key add owner", "another name"),
    ],
)
def test_a_wrong_call_says_what_would_be_right(home, call, advice):
    assert advice in home.run(*call.split(), status=2).stderr


def test_a_key_is_shown_once(home):
    assert home.json("usage") == home.json("key", "ls") == []
    targets = ["--target", MODEL, "--target", "typo"]
    first = home.run("key", "add", "n8n", "--rate", "60/min", "--tokens", "1M/day", *targets)
    assert re.fullmatch(r"nm-[0-9a-f]{48}\n", first.stdout)
    assert 'is called "typo"' in first.stderr
    assert "allow_anonymous_loopback" in first.stderr
    assert home.run("key", "add", "ops", "--admin").stderr == ""
    assert "key rotate" in home.run("key", "add", "n8n", status=1).stderr
    home.run("key", "set", "n8n", "--rate", "none", "--monitor")
    n8n, ops = home.json("key", "ls")
    assert (n8n["rate"], n8n["tokens"], n8n["targets"]) == (None, "1M/day", [NAME, "typo"])
    assert (n8n["monitor"], n8n["admin"], ops["admin"]) == (True, False, True)
    assert first.stdout.strip() not in home.run("key", "ls").stdout
    assert "key ls" in home.run("key", "rm", "nobody", status=1).stderr


def test_limits_outlast_a_rotation_and_a_restart(either_home):
    home = either_home()
    with home.serve(MODEL, "--driver", "process") as server:
        old = add_key(home, "n8n", "--rate", "2/hour")
        thrifty = add_key(home, "agent", "--tokens", "10/day")
        assert [chat(server, key).status_code for key in (old, thrifty)] == [200, 200]
        key = home.run("key", "rotate", "n8n").stdout.strip()
        assert [chat(server, key).status_code for key in (old, key, key)] == [401, 200, 429]
    with home.serve("--driver", "process") as server:
        for secret, period in [(key, 3600), (thrifty, 86400)]:
            refused = chat(server, secret)
            assert refused.status_code == 429
            assert int(refused.headers["Retry-After"]) == pytest.approx(period, abs=300)
        home.run("key", "rm", "n8n")
        assert chat(server, key).status_code == 401


def test_a_ledger_that_cannot_be_written_is_loud_and_loses_nothing(home):
    with home.serve(MODEL, "--driver", "process") as server:
        with broken_ledger(home):
            assert [chat(server).status_code for _ in range(2)] == [200, 200]
            assert server.log.read_text().count("cannot use the ledger") == 1
            assert "nearmetal_ledger_up 0\n" in server.http.get("/metrics").text
        (row,) = wait_until(lambda: home.json("usage"), "the waiting records")
        assert row["requests"] == 2
