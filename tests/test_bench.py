"""`bench`: what it reports and what it refuses. Nothing here depends on how fast anything is."""

import contextlib
import hashlib
import json
import re
import signal
import statistics
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import pytest

from harness import BINARY, ENGINE, MODEL, NAME, Home, is_alive, wait_until

SHORT = ["--rounds", "2", "--tokens", "8"]
KEY = "key-of-the-mock"
MARKUP = "<script>alert(1)</script>"


def samples(report, part):
    return report["samples"][part]["native"] + report["samples"][part]["vm"]


def children_of(parent):
    children = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n".encode() in status.read_bytes():
                children.append(int(status.parent.name))
    return children


@pytest.mark.slow
def test_a_vm_is_measured_against_native(home, model_file, tmp_path):
    page = tmp_path / "report é.html"
    workload = [*SHORT, "--prompt-tokens", "100"]
    report = home.json("bench", MODEL, *workload, "--threads", "1", "--html", page)

    for part in ("decode", "prompt"):
        speed, taken = report[part], report["samples"][part]
        native, vm = (statistics.median(s["tok_s"] for s in taken[x]) for x in ("native", "vm"))
        assert [speed["native_tok_s"], speed["vm_tok_s"]] == pytest.approx([native, vm])
        assert speed["share"] == pytest.approx(vm / native)
        assert speed["tax_ms_per_token"] == pytest.approx(1000 / vm - 1000 / native)
        assert speed["share_ci95"][0] <= speed["share"] <= speed["share_ci95"][1]
    assert [sample["tokens"] for sample in samples(report, "decode")] == [7] * 4
    assert [sample["tokens"] for sample in samples(report, "prompt")] == [100] * 4
    assert all(s["cached_tokens"] == s["prompt_tokens"] - 1 for s in samples(report, "first_token"))
    for pair in ("first_token_ms", "cold_start_s", "host_memory_bytes", "gateway_ms_per_token"):
        assert min(report[pair].values()) > 0, pair

    step, bandwidth, conditions = report["breakdown"], report["bandwidth"], report["conditions"]
    assert step["outside_device_ms"] == pytest.approx(step["guest_ms"] + step["transport_ms"])
    assert step.pop("waiting_ms") >= 0
    assert min(step.values()) > 0
    # This model multiplies by its embeddings too, so each token reads about all of it.
    assert bandwidth["bytes_per_token"] == pytest.approx(model_file.stat().st_size, rel=0.25)
    read = report["decode"]["vm_tok_s"] * bandwidth["bytes_per_token"]
    assert bandwidth["vm_used"] == pytest.approx(read / bandwidth["bytes_per_s"])
    assert conditions["model_sha256"] == hashlib.sha256(model_file.read_bytes()).hexdigest()
    assert re.fullmatch("[0-9a-f]{12}", conditions["engine_commit"])
    assert (conditions["model"], conditions["driver"], conditions["threads"]) == (NAME, "qemu", 1)
    assert conditions["native_threads"] == 1
    assert conditions["accel"] in ("kvm", "emulated")
    assert conditions["qemu"][0].isdigit()
    assert report["guest_memory_bytes"] > 0
    assert report["greedy_equal"] is (len(set(samples(report, "greedy"))) == 1)
    assert conditions["kernels"] == "auto"
    assert conditions["instructions"]
    assert conditions["synthetic"] is None
    assert report["several"] is None

    # The planner has learnt from it, and would have foretold it.
    plan = home.json("plan", MODEL, "--threads", "1", "--depth", "4")
    assert plan["decode_tok_s"] == pytest.approx(report["decode"]["vm_tok_s"], rel=0.01)
    assert plan["machine"]["calibrated_with"] == NAME
    assert plan["machine"]["fixed_ms"]["value"] == pytest.approx(step["outside_device_ms"])

    html = page.read_text()
    assert html.count("<svg") == 4
    assert conditions["model_sha256"] in html
    assert not re.search(r"<script|src=|href=|url\(|NaN|\binf\b", html)


@pytest.mark.slow
def test_several_clients_decode_under_a_schema_from_a_cached_context(home):
    workload = [*SHORT, "--prompt-tokens", "0", "--depth", "100", "--schema"]
    settings = ["--driver", "process", "--threads", "1", "--parallel", "2"]
    report = home.json("bench", MODEL, *workload, *settings)
    assert report["prompt"] is None
    taken = [(s["tokens"], s["depth"], s["cached_tokens"]) for s in samples(report, "decode")]
    assert taken == [(2 * 7, 100, 99)] * 4


@pytest.mark.slow
def test_several_vms_run_a_synthetic_model_at_once(home, tmp_path):
    page = tmp_path / "report.html"
    workload = ["--rounds", "2", "--tokens", "32", "--prompt-tokens", "64", "--vms", "2"]
    call = ["bench", "--synthetic", "tiny", *workload, "--driver", "process", "--html", page]
    report = home.json(*call, *ENGINE)
    assert (report["conditions"]["kernels"], report["greedy_equal"]) == ("engine", True)
    assert report["conditions"]["synthetic"]["shape"] == "tiny"
    assert [len(speeds) for speeds in report["each_tok_s"].values()] == [2, 2]
    for sample in samples(report, "decode"):
        assert sample["tokens"] == 2 * 31
        assert sample["tok_s"] <= sum(sample["each_tok_s"])
    assert [sample["tokens"] for sample in samples(report, "prompt")] == [64] * 4

    text, *others = samples(report, "greedy")
    assert others == [text] * 3
    assert re.fullmatch("[ -~]+", text)
    assert len(set(text.split())) > 16
    assert not (home.path / "calibration.json").exists()

    several = report["several"]
    for rival, streams in (("one_vm", 1), ("batched", 2)):
        taken = report["samples"][rival]
        assert [sample["tokens"] for sample in taken] == [streams * 31] * 2
        speed = statistics.median(sample["tok_s"] for sample in taken)
        assert several[rival]["share"] == pytest.approx(report["decode"]["vm_tok_s"] / speed)
        assert several["planned"][f"{rival}_tok_s"] > 0
    for side, each in report["each_tok_s"].items():
        assert several["spread"][side] == pytest.approx(max(each) / min(each) - 1)
        one, further = several["one_server_bytes"][side], several["further_server_bytes"][side]
        assert one + further == report["host_memory_bytes"][side]
    assert several["planned"]["kv_bytes"] > 0
    if trials := several["native"]["trials"]:
        best = max(trials, key=lambda trial: trial["tok_s"] or 0)
        assert several["native"]["threads"] == best["threads"]

    audio = several["audio"]
    assert (audio["reserved"] is None) == (report["conditions"]["cores"] == 1)
    for kind in filter(audio.get, ("idle", "busy", "reserved")):
        misses = audio[kind]
        assert len(misses["stretches"]) == 2
        assert misses["periods"] == audio["idle"]["periods"] >= 200
        assert misses["missed_share"] == pytest.approx(misses["missed"] / misses["periods"])
        assert (misses["steps_per_s"] is None) == (kind == "idle")
    html = page.read_text()
    for words in ("1 VM alone", "1 VM, --parallel 2", "KV cache of one", "AUDIO DEADLINES"):
        assert words in html


def test_a_named_vm_is_measured_with_its_own_settings(home):
    settings = ["--driver", "process", "--threads", "1", "--ctx", "512", "--shares", "3"]
    home.run("vm", "create", "mine", "--model", MODEL, *settings, "--bandwidth-limit", "1TB/s")
    assert "vm set" in home.run("bench", "mine", "--threads", "2", status=2).stderr
    conditions = home.json("bench", "mine", *SHORT, "--prompt-tokens", "0")["conditions"]
    keys = ("model", "driver", "threads", "ctx", "bandwidth_limit")
    assert [conditions[key] for key in keys] == [NAME, "process", 1, 512, 10**12]
    # A limit says nothing about the machine, so only the native side has taught the planner.
    runs = json.loads((home.path / "calibration.json").read_text())["runs"]
    assert [run["driver"] for run in runs] == ["native"]


def test_a_synthetic_model_is_made_once_and_its_weights_are_centred(tmp_path):
    home = Home(tmp_path / "home", tmp_path / "cache é")
    call = ["bench", "--synthetic", "tiny", "--generate-only"]
    path = Path(home.run(*call).stdout.rstrip("\n"))
    whole = path.read_bytes()
    tensors = gguf.GGUFReader(path).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32", "Q4_K", "Q6_K"}
    for tensor in tensors:
        if "ffn_down" in tensor.name:
            weights = gguf.dequantize(tensor.data, tensor.tensor_type) * 768**0.5
            assert (weights.mean(), weights.std()) == pytest.approx((0, 1), abs=0.03)

    assert home.run(*call).stderr == ""
    path.write_bytes(whole[:-1])
    home.run(*call)
    assert path.read_bytes() == whole


@pytest.mark.slow
def test_a_low_share_fails_and_the_reports_are_still_written(home, tmp_path):
    page = tmp_path / "report.html"
    call = ["bench", MODEL, *SHORT, "--prompt-tokens", "0", "--driver", "native", "--threads", "1"]
    done = home.run(*call, "--min-share", "1000000%", "--html", page, status=1)
    assert re.search(r"decode reached [\d.]+% of native, under", done.stderr)
    assert re.search(r"^decode +[\d.]+ tok/s +[\d.]+ tok/s", done.stdout, re.MULTILINE)
    assert "bandwidth used" not in done.stdout
    assert "</html>" in page.read_text()


def test_an_interrupt_leaves_no_process(home):
    call = [BINARY, "bench", MODEL, "--rounds", "1000", "--tokens", "2", "--threads", "1"]
    with subprocess.Popen(
        [*call, "--driver", "process"], env=home.env, stderr=subprocess.DEVNULL
    ) as bench:

        def all_children():
            assert bench.poll() is None
            pids = children_of(bench.pid)
            # Native's server, and the other side's server and device.
            return len(pids) == 3 and pids

        try:
            children = wait_until(all_children, "both sides")
        finally:
            bench.send_signal(signal.SIGINT)
        assert bench.wait(timeout=30) == 130
    wait_until(lambda: not any(map(is_alive, children)), "the sides to end", timeout=10)


class Mock(BaseHTTPRequestHandler):
    """A strict endpoint: it wants its key, refuses extensions, and sends two tokens an event."""

    FIELDS = frozenset(
        ["model", "prompt", "max_tokens", "seed", "temperature", "stream", "stream_options"]
    )

    def do_GET(self):
        self.answer(200, {"data": [{"id": MARKUP}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.answer(401, {"error": {"message": "no \x1b[31mkey"}})
        elif request.keys() != self.FIELDS or request["model"] != MARKUP:
            self.answer(400, {"error": "unknown field or model"})
        else:
            self.server.prompts.append(request["prompt"])
            self.stream(len(request["prompt"].split()), request["max_tokens"])

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def stream(self, prompt_tokens, tokens):
        self.send_response(200)
        self.end_headers()
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
        texts = [{"choices": [{"text": "two tokens"}]}] * max(tokens // 2, 1)
        for event in [*texts, {"choices": [], "usage": usage}]:
            self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
            time.sleep(0.1)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.prompts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_an_endpoint_is_measured_by_its_own_counts(home, mock, tmp_path):
    page = tmp_path / "report.html"
    call = ["bench", "--url", mock.url, "--key-env", "MOCK_KEY", *SHORT, "--json", "--html", page]
    done = home.run(*call, env={"MOCK_KEY": KEY})
    report, html = json.loads(done.stdout), page.read_text()
    assert [sample["tokens"] for sample in samples(report, "decode")] == [7, 7]
    assert [sample["tokens"] for sample in samples(report, "prompt")] == [512, 512]
    assert len({prompt.split()[0] for prompt in mock.prompts[-3:]}) == 3
    assert [report["decode"][key] for key in ("native_tok_s", "share", "share_ci95")] == [None] * 3
    assert report["cold_start_s"] == {"native": None, "vm": None}
    assert report["conditions"]["url_model"] == MARKUP
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    assert KEY not in done.stdout + done.stderr + html


@pytest.mark.slow
def test_an_endpoint_is_compared_with_native(home):
    settings = ["--threads", "1"]
    with home.serve(MODEL, "--driver", "process", *settings) as server:
        wait_until(lambda: server.http.get("/health").is_success, "the model")
        workload = [*SHORT, "--prompt-tokens", "32"]
        report = home.json("bench", MODEL, "--url", f"{server.url}/v1/", *workload, *settings)
    assert report["prompt"]["share"] > 0
    assert [sample["tokens"] for sample in samples(report, "prompt")] == [32] * 4
    assert report["cold_start_s"]["vm"] is None
    assert report["conditions"]["url_model"] == NAME


def test_an_endpoints_refusal_names_the_next_step(home, mock):
    error = home.run("bench", "--url", mock.url, status=1).stderr
    assert "status 401: no key; name the variable" in error
    call = ["bench", "--url", mock.url, "--key-env", "MOCK_KEY", "--model", "other"]
    assert "check --url and --model" in home.run(*call, env={"MOCK_KEY": KEY}, status=1).stderr


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        ([], 2, "<TARGET>"),
        (["--synthetic", "9b"], 2, "1b, 3b, 7b, 70b"),
        ([MODEL, "--synthetic", "1b"], 2, "--synthetic"),
        (["--url", "URL", "--vms", "2"], 2, "--vms"),
        ([MODEL, "--rounds", "1"], 2, "--rounds"),
        ([MODEL, "--min-share", "90"], 2, "such as 0.9 or 90%"),
        ([MODEL, "--html", "no/such/folder.html"], 2, "a folder that exists"),
        ([MODEL, "--model", "name"], 2, "--url"),
        ([MODEL, "--depth", "8k", "--driver", "native"], 1, "raise --ctx"),
        ([MODEL, "--depth", "4k", "--clients", "2"], 1, "raise --ctx"),
        ([MODEL, "--agents", "2", "--prompt-tokens", "0"], 2, "--prompt-tokens"),
        ([MODEL, "--agents", "2", "--vms", "2"], 2, "--agents"),
        (["--url", "URL", "--min-share", "0.9"], 2, "name a TARGET"),
        (["--url", "URL", "--key-env", "NOT_SET"], 2, "holds no key"),
        (["--url", "URL", "--schema"], 2, "--schema"),
        ([MODEL, "--url", "URL", "--driver", "process"], 2, "leave --driver out"),
    ],
)
def test_wrong_calls_are_refused_before_any_request(home, mock, call, status, words):
    call = [mock.url if word == "URL" else word for word in call]
    assert words in home.run("bench", *call, status=status).stderr
    assert mock.prompts == []


def test_llama_bench_results_are_compared(home, tmp_path):
    def save(name, speeds, threads=4):
        test = {"n_threads": threads, "n_prompt": 0, "n_gen": 128, "samples_ts": speeds}
        (tmp_path / name).write_text(f"loading\r\n{json.dumps(test)}\r\n", encoding="utf-16")
        return tmp_path / name

    native, vm = save("native.jsonl", [49, 50, 90]), save("vm.jsonl", [39, 40, 41])
    report = home.json("bench", "compare", native, vm)
    assert (report["decode"]["share"], report["decode"]["tax_ms_per_token"]) == (0.8, 5)
    assert report["prompt"] is None
    assert "80.00%" in home.run("bench", "compare", native, vm, "--min-share", "80%").stdout
    home.run("bench", "compare", native, vm, "--min-share", "0.81", status=1)
    unlike = home.run("bench", "compare", native, save("other.jsonl", [40], threads=8), status=1)
    assert "n_threads is 4 for native and 8 for the VM" in unlike.stderr


@pytest.mark.slow
def test_agents_take_turns_beside_plain_llama_server(home):
    small = ["--rounds", "2", "--tokens", "4", "--prompt-tokens", "64", "--driver", "process"]
    call = ["bench", MODEL, "--json", "--agents", "5", *small, "--", "--top-k", "20"]
    report = json.loads(home.run(*call).stdout)
    command = "llama-server --model model-00001-of-00001.gguf --host server.sock --top-k 20"
    assert report["conditions"]["native_command"] == command
    assert report["conditions"]["native_threads"] >= 1
    agents = report["agents"]
    assert [len(samples) for samples in agents["samples"]["vm"]] == [5, 5]
    assert min(agents["hit_rate"].values()) > 0.6
    assert agents["ratio"] == pytest.approx(
        agents["first_token_ms"]["vm"] / agents["first_token_ms"]["native"]
    )
    assert (
        agents["restarted"]["hit_rate"]["native"]
        < 0.2
        < 0.6
        < agents["restarted"]["hit_rate"]["vm"]
    )
    assert list(home.path.rglob("*.prompt")) == []
