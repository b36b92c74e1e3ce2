"""Several gateways with one ledger on PostgreSQL, and that database's faults."""

import os
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clients import add_key, bearer
from harness import ROOT, wait_until
from postgres import PASSWORD, faulty_proxy, set_ledger
from remote_mock import CHAT, ask, tagged

pytest_plugins = ["postgres", "remote_mock"]

RELEASED = ROOT / "tests/formats/v1/ledger.sqlite"
# The mock's answer counts 11 tokens of input and 3 of output.
TOKENS = 14


@pytest.fixture
def database(postgres):
    return postgres.database()


@pytest.fixture
def new_host(new_home, mock, postgres, database):
    """Makes homes that share the database, which they reach at `port`."""

    def new_host(port=None, keys_of=None):
        home = set_ledger(new_home(), postgres.url(database, port))
        home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
        if keys_of:
            shutil.copy(keys_of.path / "keys.json", home.path)
        return home

    return new_host


@pytest.fixture
def stored(postgres, database):
    """Gives the sorted tags of the rows in PostgreSQL itself."""
    return lambda: sorted(postgres.sql(database, "SELECT tag FROM nearmetal.requests"))


def send(server, tag="", key=None):
    """Sends a request, whose id is the same as every other's, and returns the status."""
    headers = tagged(tag) | bearer(key) | {"X-Request-Id": "same"}
    return server.http.post(CHAT, json=ask(), headers=headers).status_code


def send_quickly(server, tags, key=None):
    began = time.monotonic()
    assert {send(server, tag, key) for tag in tags} == {200}
    # Far less than one of the database's time limits for each.
    assert time.monotonic() - began < len(tags) / 2


def metric(server, name, key=None):
    text = server.http.get("/metrics", headers=bearer(key)).text
    return int(re.search(rf"^nearmetal_ledger_{name} (\d+)$", text, re.MULTILINE)[1])


def names(prefix, count=20):
    return [f"{prefix}{number:02}" for number in range(count)]


def test_every_report_covers_all_hosts(new_host, stored):
    first, second = new_host(), new_host()
    with first.serve("mock") as one, second.serve("mock") as two:
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(send, [one, two] * 20, names("r", 40))) == {200}
        wait_until(lambda: stored() == names("r", 40), "the rows", timeout=30)
        (total,) = first.json("usage", "--total")
        assert (total["requests"], total["input_tokens"], total["output_tokens"]) == (40, 440, 120)
        assert one.http.get("/dashboard/usage?by=tag&since=1h").json()["total"] == total
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "usage"}}
        accept = {"Accept": "application/json, text/event-stream"}
        assert '"total":{"requests":40,' in two.http.post("/mcp", json=call, headers=accept).text
    (row,) = second.json("usage", "--by", "host")
    assert (row["host"], row["requests"]) == (socket.gethostname(), 40)
    assert {row["host"] for row in second.json("requests", "same")} == {socket.gethostname()}
    assert not (first.path / "ledger.sqlite").exists()


def test_limits_cover_all_hosts_and_count_nothing_twice(new_host, stored):
    first = new_host()
    rate = add_key(first, "rate", "--rate", "5/hour")
    tokens = add_key(first, "tokens", "--tokens", f"{4 * TOKENS}/day")
    late = add_key(first, "late")
    second = new_host(keys_of=first)

    def settle(rows):
        """Waits until the rows are in the database, and then for three polls."""
        wait_until(lambda: len(stored()) == rows, "the rows", timeout=30)
        time.sleep(1.5)

    with first.serve("mock") as one, second.serve("mock") as two:
        for server in (one, one, two):
            assert [send(server, key=key) for key in (rate, tokens, late)] == [200] * 3
        second.run("key", "set", "late", "--rate", "4/day")
        settle(9)
        assert [send(two, key=rate) for _ in range(3)] == [200, 200, 429]
        assert [send(two, key=late) for _ in range(2)] == [200, 429]
        assert [send(one, key=tokens) for _ in range(2)] == [200, 429]
        settle(16)
        assert [send(one, key=rate), send(two, key=tokens)] == [429, 429]
    with new_host(keys_of=second).serve("mock") as three:
        assert [send(three, key=key) for key in (rate, tokens, late)] == [429] * 3


def test_each_request_is_stored_once_through_crashes_and_lost_answers(postgres, new_host, stored):
    with faulty_proxy(postgres) as proxy:
        home = new_host(proxy.port)
        postgres.tell("crash")
        with home.serve("mock") as server:
            send_quickly(server, names("a"))
            assert (metric(server, "up"), metric(server, "waiting_requests")) == (0, 20)
            assert "cannot use the ledger postgres://app@" in home.run("usage", status=1).stderr
            server.process.kill()
        with home.serve("mock") as server:
            send_quickly(server, names("b"))
            proxy.answers_to_lose = 2
            postgres.tell("start")
            wait_until(lambda: "is back" in server.log.read_text(), "the database", timeout=60)
            assert proxy.answers_to_lose == 0
            assert server.log.read_text().count("cannot use the ledger") == 1
            assert (metric(server, "up"), metric(server, "waiting_requests")) == (1, 0)

            postgres.tell("crash")
            send_quickly(server, names("c"))
            server.process.terminate()
            postgres.tell("start")
            server.process.wait()
            assert "have not reached" not in server.log.read_text()
    assert stored() == names("a") + names("b") + names("c")


def test_a_database_that_hangs_delays_no_request_and_no_stop(postgres, new_host, stored):
    with faulty_proxy(postgres) as proxy:
        home = new_host(proxy.port)
        key = add_key(home, "n8n")
        with home.serve("mock") as server:
            proxy.is_flowing.clear()
            home.run("key", "set", "n8n", "--rate", "20/day")
            send_quickly(server, names("a"), key)
            assert send(server, "refused", key) == 429
            server.process.terminate()
            assert server.process.wait(timeout=9) == 0
            assert server.log.read_text().count("21 requests have not reached the ledger") == 1
        proxy.is_flowing.set()
        assert home.json("usage")[0]["requests"] == 21
    assert stored() == [*names("a"), "refused"]


@pytest.mark.slow
def test_a_stop_waits_for_the_database_for_the_ledger_s_grace(postgres, new_host, stored):
    with faulty_proxy(postgres) as proxy:
        home = new_host(proxy.port)
        with (home.path / "config.toml").open("a") as config:
            config.write('\nledger_grace = "1h"\n')
        with home.serve("mock") as server:
            proxy.is_flowing.clear()
            send_quickly(server, names("a"))
            server.process.terminate()
            wait_until(lambda: "20 requests wait" in server.log.read_text(), "the stop", timeout=30)
            # Longer than a stop waits by default.
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(timeout=6)
            proxy.is_flowing.set()
            assert server.process.wait(timeout=60) == 0
    assert stored() == names("a")


@pytest.mark.slow
def test_a_hang_is_given_up_and_limits_catch_up_after_it(postgres, new_host, stored):
    with faulty_proxy(postgres) as proxy:
        cut_off = new_host(proxy.port)
        key = add_key(cut_off, "n8n", "--rate", "40/day", "--monitor")
        with new_host(keys_of=cut_off).serve("mock") as other:
            proxy.is_flowing.clear()
            with cut_off.serve("mock") as server:
                assert "did not answer in 5 s" in server.log.read_text()
                proxy.is_flowing.set()
                wait_until(lambda: metric(server, "up", key), "the database", timeout=60)
                proxy.is_flowing.clear()
                send_quickly(server, names("a"), key)
                send_quickly(other, names("b"), key)
                wait_until(lambda: not metric(server, "up", key), "the time limit", timeout=60)
                proxy.is_flowing.set()
                wait_until(lambda: stored() == names("a") + names("b"), "the rows", timeout=60)
                time.sleep(2)
                assert [send(server, key=key), send(other, key=key)] == [429, 429]


def test_a_sqlite_ledger_is_moved_in_by_the_command_or_by_the_gateway(home, new_host, stored):
    assert "set `ledger`" in home.run("ledger", "import", status=1).stderr
    home = new_host()
    assert "no SQLite ledger" in home.run("ledger", "import", status=1).stderr
    assert "not a database" in home.run("ledger", "import", __file__, status=1).stderr
    file = shutil.copy(RELEASED, home.path)
    assert "ledger import" in home.run("usage").stderr
    with home.serve("mock") as server:
        wait_until(lambda: "Moved 1 requests" in server.log.read_text(), "the move", timeout=30)
    assert home.run("usage").stderr == ""
    again = new_host().run("ledger", "import", file, "--host", "old").stderr
    assert re.fullmatch(r"Moved 0 requests .*; 1 were there already\n", again)
    assert stored() == ["nightly"]


def test_the_password_is_taken_from_each_place_and_shown_in_none(postgres, database, home):
    url = postgres.url(database)
    right, wrong = (url.replace("app@", f"app:{it}@") for it in (PASSWORD, "shut-sesame"))
    set_ledger(home, wrong)
    del home.env["PGPASSWORD"]
    with home.serve() as server:
        outputs = [server.log.read_text(), home.run("usage", status=1).stderr]
    outputs += [home.run("doctor").stdout]
    for output in outputs:
        assert f"{url}: password authentication failed" in output
        assert "sesame" not in output

    assert home.run("usage", "--json", env={"NEARMETAL_LEDGER": right}).stdout == "[]\n"
    error = home.run("serve", env={"NEARMETAL_LEDGER": f"{right}?ssl=1"}, status=1).stderr
    assert "NEARMETAL_LEDGER is wrong" in error
    assert "sesame" not in error


def test_a_gateway_does_not_start_on_newer_tables(postgres, database, new_host):
    home = new_host()
    with home.serve():
        postgres.sql(database, "UPDATE nearmetal.format SET version = 77")
    error = home.run("serve", "--listen", "0", status=1, timeout=30).stderr
    assert f"error: the ledger {postgres.url(database)} has version 77" in error


def make_certificate(folder, name, *options):
    """Makes NAME.crt and NAME.key, which the folder's owner may read."""
    files = ["-out", f"{name}.crt", "-keyout", f"{name}.key", "-subj", f"/CN={name}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command = ["openssl", "req", "-x509", *key, *files, *options]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    os.chown(folder / f"{name}.key", folder.stat().st_uid, -1)


def test_tls_follows_sslmode(postgres, database, home):
    folder = postgres.folder

    def refusal(query, host="127.0.0.1"):
        """Why `usage` fails with these parameters, in which ~ is the server's folder."""
        url = postgres.url(database).replace("127.0.0.1", host)
        env = home.env | {"NEARMETAL_LEDGER": f"{url}?{query}".replace("~", str(folder))}
        command = [home.binary, "usage", "--json"]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stderr

    def present(name):
        files = {"cert": f"{name}.crt", "key": f"{name}.key", "ca": "ca.crt"}
        settings = [f"ssl_{kind}_file = '{folder / file}'" for kind, file in files.items()]
        changes = [f"ALTER SYSTEM SET {setting}" for setting in [*settings, "ssl = on"]]
        postgres.sql(database, *changes, "SELECT pg_reload_conf()")
        trusting = f"sslmode=verify-full&sslrootcert=~/{name}.crt"
        wait_until(lambda: not refusal(trusting), "the certificate", timeout=30)

    home.env["PGPASSWORD"] = PASSWORD
    assert "does not support TLS" in refusal("sslmode=require")
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, options in {"ca": [], "own": address, "db": signed + address, "app": signed}.items():
        make_certificate(folder, name, *options)
    present("own")
    present("db")
    assert refusal("channel_binding=require") == refusal("sslmode=require") == ""
    assert refusal("sslmode=verify-full&sslrootcert=~/ca.crt") == ""
    assert refusal("sslmode=verify-ca&sslrootcert=~/ca.crt", "localhost") == ""
    assert "not valid for" in refusal("sslmode=verify-full&sslrootcert=~/ca.crt", "localhost")
    for query in ("sslmode=verify-full", "sslmode=require&sslrootcert=~/own.crt"):
        assert "UnknownIssuer" in refusal(query)
    assert "absent.crt" in refusal("sslrootcert=~/absent.crt")

    rules = folder / "data/pg_hba.conf"
    rules.write_text(f"hostssl {database} app 127.0.0.1/32 cert\n{rules.read_text()}")
    postgres.sql(database, "SELECT pg_reload_conf()")
    wait_until(lambda: "client certificate" in refusal(""), "the rule", timeout=30)
    assert refusal("sslcert=~/app.crt&sslkey=~/app.key") == ""


def test_a_report_on_another_database_takes_nothing_from_the_spool(postgres, new_host, stored):
    home, other = new_host(), postgres.database()
    with home.serve("mock") as server:
        postgres.tell("crash")
        send_quickly(server, names("a"))
        server.process.kill()
    postgres.tell("start")
    elsewhere = {"NEARMETAL_LEDGER": postgres.url(other)}
    assert home.run("usage", "--json", env=elsewhere).stdout == "[]\n"
    assert home.json("usage")[0]["requests"] == 20
    assert stored() == names("a")


def test_a_gateway_takes_the_spool_along_to_another_database(postgres, database, new_host, stored):
    home = set_ledger(new_host(), postgres.url("absent"))
    with home.serve("mock") as server:
        send_quickly(server, names("a"))
        server.process.kill()
    with set_ledger(home, postgres.url(database)).serve("mock"):
        assert stored() == names("a")


def test_a_dump_is_restored_under_a_running_gateway(postgres, database, new_host, stored):
    with new_host().serve("mock") as server:
        send_quickly(server, ["a"])
        wait_until(lambda: stored() == ["a"], "the row", timeout=30)
        dump = postgres.client("pg_dump", database)
        postgres.sql(database, "DROP SCHEMA nearmetal CASCADE")
        send_quickly(server, ["b"])
        wait_until(lambda: "is back" in server.log.read_text(), "new tables", timeout=30)
        postgres.client("psql", database, "-Xq", stdin=dump)
        send_quickly(server, ["c"])
        wait_until(lambda: stored() == ["a", "b", "c"], "the rows", timeout=10)


def test_a_wrong_config_stops_a_report_only_if_it_may_name_a_ledger(home):
    config = home.path / "config.toml"
    for text in ("colour = 1", "fallback.m = 'gone'", "listen = "):
        config.write_text(text)
        assert home.json("usage") == home.json("requests") == []
    config.write_text("ledger = 'postgres://app@/db?host=/absent")
    assert "config.toml, line 1" in home.run("usage", status=1).stderr
    assert "config.toml, line 1" in home.run("doctor").stdout


def test_no_service_is_installed_that_would_lack_the_ledgers_variables(home):
    url = "postgres://app@127.0.0.1/db"
    install = ["service", "install", "--print"]
    libpq = {"PGPASSWORD": PASSWORD, "PGSSLMODE": "verify-full"}
    assert "NEARMETAL_HOME" in home.run(*install, env=libpq).stdout
    error = home.run(*install, env={"NEARMETAL_LEDGER": url}, status=1).stderr
    assert "would not get NEARMETAL_LEDGER" in error

    config = home.path / "config.toml"
    config.write_text(f"ledger = '{url}'")
    assert "not get PGSSLMODE, PGPASSWORD" in home.run(*install, env=libpq, status=1).stderr
    config.write_text(f"ledger = '{url}?password={PASSWORD}&sslmode=require'")
    assert PASSWORD not in home.run(*install, env=libpq).stdout
