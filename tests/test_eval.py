"""`eval`: its report, its exit status and its clones. The crate's own tests cover the files."""

import json
import threading
import time
from http.server import ThreadingHTTPServer

import pytest

from harness import MODEL, QUESTION, ROOT
from remote_mock import Handler

SAMPLES = ROOT / "tests/cases"


class Parrot(Handler):
    """Answers with the prompt, a word at a time, and fails on the prompt "fail"."""

    def stream(self, body, script, usage, seen):
        def send(event):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        prompt = body["messages"][-1]["content"]
        self.server.bodies.append(body)
        if prompt == "fail":
            self.answer(500, json.dumps({"error": {"message": "out of order"}}))
            return
        with self.server.lock:
            self.server.busy += 1
            self.server.most = max(self.server.most, self.server.busy)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        words = prompt.split(" ")
        for word in words:
            time.sleep(self.server.gap)
            send({"choices": [{"index": 0, "delta": {"content": f"{word} "}}]})
        with self.server.lock:
            self.server.busy -= 1
        send({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
        send({"choices": [], "usage": usage | {"completion_tokens": len(words)}})
        self.wfile.write(b"data: [DONE]\n\n")


@pytest.fixture
def parrot(home):
    """The remote `parrot` of `home`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.seen, server.bodies, server.lock = {}, [], threading.Lock()
        server.busy = server.most = server.gap = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        home.run("remote", "add", "parrot", "--url", url, "--model", "big")
        yield server
        server.shutdown()


@pytest.fixture
def write(tmp_path):
    def write(*cases):
        path = tmp_path / "my cases.jsonl"
        path.write_text("".join(json.dumps(case) + "\n" for case in cases))
        return path

    return write


def verdicts(report):
    return [(result["line"], result["passed"]) for result in report["results"]]


def test_clones_run_beside_a_serving_vm_and_leave_it_alone(home, parrot, write):
    prompt = QUESTION[0]["content"]
    cases = write(*({"prompt": prompt, "contains": city} for city in ("Paris", "Oslo", "Paris")))
    home.run("vm", "create", "bot", "--model", MODEL)
    with home.serve("bot") as server:
        before = server.status()["pids"]
        targets = ["bot", MODEL, "parrot"]
        reports = home.json("eval", cases, *targets, "--max-parallel", "2", "--max-tokens", "12")
        assert (server.status()["state"], server.status()["pids"]) == ("running", before)

    assert [(report["target"], report["passed"], report["parallel"]) for report in reports] == [
        ("bot", 2, 2),
        (MODEL, 2, 2),
        ("parrot", 0, 2),
    ]
    for report in reports[:2]:
        assert verdicts(report) == [(1, True), (2, False), (3, True)]
        assert len({result["output"] for result in report["results"]}) == 1
        assert min(report["first_token_p50_ms"], report["decode_tok_s"]) > 0


def test_a_target_that_does_not_start_fails_the_command_but_not_the_others(home, parrot, write):
    cases = write({"prompt": "a", "equals": "a"})
    settings = ["--driver", "process", "--", "--no-such-flag"]
    done = home.run("eval", cases, MODEL, "parrot", "--json", *settings, status=1)
    broken, sound = json.loads(done.stdout)
    assert (verdicts(broken), broken["decode_tok_s"], sound["passed"]) == ([(1, False)], None, 1)
    assert f"{MODEL} answered no case" in done.stderr
    assert "did not start" in broken["error"]


def test_the_report_has_each_failure_and_min_pass_sets_the_status(home, parrot, write):
    cases = write(
        {"prompt": "4", "equals": 4},
        {"prompt": '{"a": 1}', "schema": {"required": ["a"]}},
        {"prompt": "Lyon", "contains": "Paris"},
        {"prompt": "fail", "regex": ".*"},
    )
    (report,) = home.json("eval", cases, "parrot")
    assert report.items() >= {"target": "parrot", "cases": 4, "passed": 2, "error": None}.items()
    right, _, wrong, failed = report["results"]
    assert right == {"line": 1, "passed": True, "output": "4 ", "reason": None}
    assert (wrong["output"], wrong["reason"]) == ("Lyon ", 'does not contain "Paris"')
    assert (failed["passed"], "out of order" in failed["reason"]) == (False, True)

    home.run("eval", cases, "parrot", "--min-pass", "50%")
    done = home.run("eval", cases, "parrot", "--min-pass", "0.9", status=1)
    assert "parrot passed 2 of 4 cases" in done.stderr
    assert 'parrot, line 3: does not contain "Paris"\n  prompt: "Lyon"\n' in done.stdout
    assert done.stdout.splitlines()[-1].split()[:3] == ["parrot", "2/4", "50.0%"]
    assert "such as 0.9" in home.run("eval", cases, "parrot", "--min-pass", "90", status=2).stderr


def test_four_run_at_once_and_are_timed(home, parrot, write):
    parrot.gap = 0.1
    (report,) = home.json("eval", write(*[{"prompt": "a b c d e f", "regex": "f$"}] * 6), "parrot")
    assert (report["passed"], parrot.most) == (6, 4)
    assert 100 <= report["first_token_p50_ms"] < 600
    assert 4 < report["decode_tok_s"] < 20
    assert sum(row["requests"] for row in home.json("usage", "--by", "client")) == 6


def test_a_spreadsheets_file_asks_what_its_jsonl_twin_asks(home, parrot, tmp_path):
    saved = tmp_path / "saved.csv"
    saved.write_text((SAMPLES / "sample.csv").read_text("utf-8"), "cp1252", newline="\r\n")
    assert "choose CSV UTF-8" in home.run("eval", saved, "parrot", status=1).stderr
    saved.write_text((SAMPLES / "sample.csv").read_text("utf-8"), "utf-8-sig", newline="\r\n")
    done = home.run("eval", saved, "parrot", "--max-parallel", "1", "--json")
    assert [line for line, _ in verdicts(json.loads(done.stdout)[0])] == [2, 3, 4, 6, 7]

    home.run("eval", SAMPLES / "sample.jsonl", "parrot", "--max-parallel", "1")
    assert (parrot.bodies[:5], parrot.most) == (parrot.bodies[5:], 1)
    assert [body["max_tokens"] for body in parrot.bodies[:2]] == [1024, 8]
    assert parrot.bodies[3]["messages"][0]["role"] == "system"
    assert all(body["temperature"] == 0 and "cache_prompt" not in body for body in parrot.bodies)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_answer_cannot_drive_the_terminal(home, parrot, write, flags):
    cases = write({"prompt": "\x1b]0;title\x07 \u202e plain \x9b", "equals": "other"})
    done = home.run("eval", cases, "parrot", *flags)
    assert "plain" in done.stdout
    assert not set(done.stdout + done.stderr) & set("\x1b\x07\u202e\x9b")


def test_a_bad_file_is_refused_by_line_before_any_target_is_looked_for(home, write):
    cases = write({"prompt": "a", "contians": "b"}, {"prompt": "a", "regex": "("})
    done = home.run("eval", cases, "no-such-model", status=1)
    first, second = done.stderr.splitlines()
    assert 'my cases.jsonl, line 1: "contians" looks like contains' in first
    assert 'line 2: the regex "(" is not valid' in second
    assert done.stdout == ""
