"""`eval`: its report, its exit status and its clones. The crate's own tests cover the files."""

import json
import threading
import time
from http.server import ThreadingHTTPServer

import pytest

from agent_vms import template
from harness import MODEL, QUESTION, ROOT
from remote_mock import Handler

SAMPLES = ROOT / "tests/cases"


class Parrot(Handler):
    """Answers with the prompt, a word at a time, and fails on the prompt "fail".

    Given tools, it calls each, with the prompt as the arguments.
    """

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
        deltas = [] if "tools" in body else [{"content": f"{word} "} for word in words]
        for index, tool in enumerate(body.get("tools", [])):
            parts = [{"name": tool["function"]["name"]}, *({"arguments": it} for it in words)]
            deltas += [{"tool_calls": [{"index": index, "function": part}]} for part in parts]
        for delta in deltas:
            time.sleep(self.server.gap)
            send({"choices": [{"index": 0, "delta": delta}]})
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


def test_a_vm_sees_the_conversation_and_its_calls_are_judged(home, write):
    def calls(**arguments):
        return {"name": "cook", "arguments": arguments}

    # The grammar of this schema leaves the test model, which knows no tools, only one call to make.
    dish = {"dish": {"const": "soup"}, "bowls": {"const": 2}}
    tool = {"name": "cook", "parameters": {"properties": dish, "required": list(dish)}}
    asked = {"messages": QUESTION, "tools": [tool]}
    forced = asked | {"tool_choice": "cook"}
    earlier = [
        {"role": "user", "content": "Cook, and tell me the name of the cook."},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": calls(dish="soup", bowls=2)}]},
        {"role": "tool", "tool_call_id": "1", "content": "The name of the cook is Zebulon."},
    ]
    recall = {"messages": earlier, "prompt": "What is the name of the cook?", "tool_choice": "none"}
    cases = write(
        forced | {"tool_calls": calls(bowls=2.0, dish="soup")},
        forced | {"tool_calls": calls(bowls=3, dish="soup")},
        forced | {"tool_calls": []},
        asked | recall | {"tool_calls": [], "contains": "Zebulon", "max_tokens": 16},
    )
    settings = ["--max-parallel", "1", "--json", "--", *template("Qwen-Qwen2.5-7B-Instruct")]
    (report,) = json.loads(home.run("eval", cases, MODEL, *settings).stdout)
    assert verdicts(report) == [(1, True), (2, False), (3, False), (4, True)], report
    right, wrong, unwanted, _ = report["results"]
    (call,) = right["tool_calls"]
    assert (call["name"], json.loads(call["arguments"])) == ("cook", {"dish": "soup", "bowls": 2})
    assert wrong["reason"].endswith('and not with {"bowls": 3, "dish": "soup"}')
    assert unwanted["reason"].startswith("makes a call that is not expected: cook(")


def test_a_remote_gets_the_tools_and_its_calls_are_in_the_report(home, parrot, write):
    asked = {"prompt": '{"n": 1, "m": 2}', "tools": [{"name": "a"}, {"name": "b"}]}
    both = ["b", {"name": "a", "arguments": {"m": 2, "n": 1}}]
    cases = write(asked | {"tool_calls": both}, asked | {"tool_calls": "a"})
    (report,) = home.json("eval", cases, "parrot")
    assert verdicts(report) == [(1, True), (2, False)]
    assert report["first_token_p50_ms"] is not None
    made = [{"name": name, "arguments": '{"n":1,"m":2}'} for name in "ab"]
    assert report["results"][1]["tool_calls"] == made
    assert '  call:   b({"n":1,"m":2})\n' in home.run("eval", cases, "parrot").stdout

    parrot.bodies.clear()
    home.run("eval", SAMPLES / "agent.csv", "parrot", "--max-parallel", "1")
    twin = json.loads((SAMPLES / "agent.jsonl").read_text().splitlines()[2])
    assert [parrot.bodies[2][name] for name in ("messages", "tools")] == [
        twin["messages"],
        twin["tools"],
    ]


def test_respelled_numbers_keep_their_score_or_are_named(home, parrot, tmp_path):
    def run(cells, status=0):
        answers = ["Agent 007", "It is 1.50", "It is 3.14", "It is true", "Take 1/2"]
        rows = [f"{answer};{cell}" for answer, cell in zip(answers, cells.split(), strict=True)]
        (tmp_path / "saved.csv").write_text("\n".join(["prompt;contains", *rows]))
        return home.run("eval", tmp_path / "saved.csv", "parrot", "--json", status=status)

    done = run("7 1,5 3,14 TRUE 01.02.2027")
    assert [passed for _, passed in verdicts(json.loads(done.stdout)[0])] == [True] * 4 + [False]
    assert 'saved.csv, line 6: contains "01.02.2027" is taken as text' in done.stderr
    assert 'line 6: contains "2-Jan" is the date' in run("7 1 3 TRUE 2-Jan", status=1).stderr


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
    assert right == {"line": 1, "passed": True, "output": "4 ", "tool_calls": [], "reason": None}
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
    case = {"prompt": "\x1b]0;title\x07 \u202e plain \x9b", "equals": "other"}
    cases = write(case, case | {"tools": [{"name": "a\x1b"}], "tool_calls": []})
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
