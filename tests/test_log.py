"""The log on stderr: its levels, and what never reaches it."""

import os
import signal

import pytest

from harness import MODEL, wait_until
from test_mcp import anyio_backend, over_http, over_stdio  # noqa: F401

SECRET = "xyzzy-plugh"
QUICK = ("--driver", "process", "--ctx", "512")


def test_rust_log_sets_the_level(home):
    def log(level):
        words = ("run", MODEL, "Hi", *QUICK, "--", "--n-predict", "2")
        return home.run(*words, env={"RUST_LOG": level}).stderr

    usual, quiet, fleet = log(""), log("warn"), log("fleet=debug")
    assert "Computing on" in usual
    assert "DEBUG" not in usual
    assert "Computing on" not in quiet
    assert "Warning: the answer was cut short" in quiet
    assert "Computing on" in fleet
    assert "DEBUG fleet::" in fleet
    assert "DEBUG gateway" not in fleet
    assert "RUST_LOG is ignored" in home.run("ls", env={"RUST_LOG": "a=loud"}).stderr
    assert "error: " in home.run("ps", env={"RUST_LOG": "off"}, status=1).stderr


@pytest.mark.anyio
async def test_no_level_logs_a_prompt(home, capfd):
    home.env["RUST_LOG"] = "trace"
    messages = [{"role": "user", "content": SECRET}]
    with home.serve(MODEL, *QUICK) as server:
        for connect in (over_http, over_stdio):
            async with connect(server) as client:
                done = await client.call_tool("generate", {"prompt": SECRET, "max_tokens": 2})
                assert not done.is_error
        assert server.complete(SECRET, 2).status_code == 200
        assert SECRET not in server.logs()

        # llama-server quotes a bad request in its complaint, which would be a crash's cause.
        schema = {"type": "json_schema", "json_schema": {"schema": {"type": SECRET}}}
        for bad in (
            {"grammar": f"a\n{SECRET}"},
            {"messages": [SECRET]},
            {"response_format": schema},
        ):
            body = {"messages": messages} | bad
            assert server.http.post("/v1/chat/completions", json=body).is_error
        finished = server.logs().count("stop processing")
        assert server.complete("Hi", 2).status_code == 200
        wait_until(lambda: server.logs().count("stop processing") > finished, "the log to catch up")
        assert "withheld" in server.logs()
        assert SECRET not in server.logs()
        os.kill(server.status()["pids"][-1], signal.SIGKILL)
        wait_until(lambda: "started again" in server.log.read_text(), "the restart")
        log = server.log.read_text() + server.logs()
    assert "DEBUG fleet::" in log
    assert " 400 refused " in log
    assert SECRET not in log + capfd.readouterr().err
