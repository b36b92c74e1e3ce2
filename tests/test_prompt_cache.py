"""Agents that take turns keep their prompts, and no key can hit another's."""

import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clients import add_key, bearer
from harness import BINARY, MODEL, NAME, ROOT, wait_until

WORDS = ["river", "stone", "garden", "window", "music", "paper", "summer", "engine", "letter"]
PROCESS = ("--driver", "process")
ONE_SLOT = ("--parallel", "1")
LENGTH = 100


def system(agent):
    return f"{agent}: " + " ".join(random.Random(agent).choices(WORDS, k=LENGTH))


def ask(server, agent, key=None, question="Why?", **more):
    """The cached tokens of an agent's turn, and its answer with log-probabilities."""
    messages = [{"role": "system", "content": system(agent)}, {"role": "user", "content": question}]
    body = {
        "model": NAME,
        "messages": messages,
        "max_tokens": 3,
        "temperature": 0,
        "logprobs": True,
    }
    answer = server.http.post("/v1/chat/completions", json=body | more, headers=bearer(key))
    assert answer.status_code == 200, answer.text
    answer = answer.json()
    tokens = [(it["id"], it["logprob"]) for it in answer["choices"][0]["logprobs"]["content"]]
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], tokens


def hits(server, agents, key=None, **more):
    """Those of the agents whose system prompts were cached."""
    return "".join(it for it in agents if ask(server, it, key, **more)[0] > LENGTH)


def stored(home):
    return sorted((home.path / "prompts").glob("*/*"))


def test_more_agents_than_slots_keep_their_prompts_on_the_host(home):
    with home.serve(MODEL) as server:
        assert "--ctx 8192 (the model's own) and --parallel 4" in server.log.read_text()
        first = [ask(server, agent)[1] for agent in "abcdef"]
        assert hits(server, "abcdef", question="And how?") == "abcdef"
        before = server.status()["device"]["bytes_written"]
        again = [ask(server, agent) for agent in "abcdef"]
        assert [tokens for _, tokens in again] == first
        assert min(cached for cached, _ in again) > LENGTH
        status = server.status()
        assert (status["ctx"], status["parallel"], status["cached_prompts"]) == (8192, 4, 6)
        assert status["device"]["bytes_written"] - before < status["prompt_cache_bytes"] / 20

    files = stored(home)
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert {path.stat().st_mode & 0o777 for path in files[0].parents[:2]} == {0o700}
    with home.serve(MODEL) as server:
        again = [ask(server, agent) for agent in "abcdef"]
        assert [tokens for _, tokens in again] == first
        assert min(cached for cached, _ in again) > LENGTH
        home.run("stop", MODEL)
        assert stored(home) == []


@pytest.mark.slow
def test_a_long_prompt_needs_no_flag_and_unused_context_costs_nothing(home):
    def device_memory(server):
        device, _, executor = server.processes()
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in (device, executor)]
        return sum(int(text.split("RssAnon:")[1].split()[0]) << 10 for text in texts)

    with home.serve(MODEL, *PROCESS) as server:
        assert [it["context_length"] for it in server.http.get("/v1/models").json()["data"]] == [
            8192
        ]
        ask(server, "a")
        # Of 755 MB of KV cache, 3 MB are in use.
        assert device_memory(server) < 50e6
        answer = server.complete([1000 + number % 900 for number in range(4500)], 1).json()
        assert answer["usage"]["prompt_tokens"] == 4500
        assert device_memory(server) > 100e6


def test_short_memory_lowers_the_defaults_and_says_so(home):
    least = home.json("plan", MODEL, "--ctx", "4096", *ONE_SLOT, *PROCESS)["host_bytes"]
    (home.path / "config.toml").write_text(f'memory_limit = "{least + 250_000_000}B"')
    plan = home.json("plan", MODEL, *PROCESS)
    assert (plan["ctx"], plan["parallel"]) == (8192, 1)
    assert 0 < plan["prompt_cache_bytes"] < 250e6
    with home.serve(*PROCESS) as server:
        assert server.http.get(f"/v1/models/{NAME}").json()["context_length"] == 8192
        ask(server, "a")
        assert "--parallel 1 (as far as memory allows)" in server.log.read_text()


@pytest.mark.parametrize(("size", "expected"), [("0", "c"), ("1MB", "c"), ("6MB", "cb")])
def test_the_cache_keeps_to_its_size(home, size, expected):
    with home.serve(MODEL, *PROCESS, *ONE_SLOT, "--prompt-cache", size) as server:
        assert hits(server, "abc") == ""
        assert hits(server, "cb") + hits(server, "a") == expected


def test_a_damaged_file_is_a_miss(home):
    with home.serve(MODEL, *PROCESS) as server:
        first = [ask(server, agent)[1] for agent in "abcd"]
    state, index, short, _whole = sorted(stored(home), key=lambda path: path.stat().st_mtime)
    for path, at in [(state, 1 << 20), (index, -100)]:
        data = bytearray(path.read_bytes())
        data[at] ^= 0x40
        path.write_bytes(data)
    short.write_bytes(short.read_bytes()[:-1])
    with home.serve(MODEL, *PROCESS) as server:
        again = [ask(server, agent) for agent in "abcd"]
        assert [tokens for _, tokens in again] == first
        assert [cached > LENGTH for cached, _ in again] == [False, False, False, True]
        assert "fails its checksum" in server.logs()
    home.run("prune")
    assert not any(path.exists() for path in (state, index, short))


def test_prompts_outlast_suspension_and_a_change_that_keeps_them_valid(home):
    home.run("vm", "create", "prod", "--model", MODEL, "--parallel", "2", "--idle", "1s")
    with home.serve() as server:

        def prod(agents):
            return hits(server, agents, model="prod")

        assert prod("abc") == ""
        wait_until(lambda: server.status()["state"] == "suspended", "the suspension")
        assert prod("abc") == "abc"
        home.run("vm", "set", "prod", *PROCESS, "--idle", "never")
        assert prod("abcd") == "abc"
        home.run("vm", "snapshot", "prod", "t")
        home.run("vm", "set", "prod", "--threads", "1", "--ctx", "2k", "--", "--temp", "0.2")
        assert prod("abcd") == "abcd"
        home.run("vm", "set", "prod", "--", "--rope-freq-base", "50000")
        assert prod("ad") == ""
        home.run("vm", "restore", "prod", "t")
        assert prod("b") == ""
    home.run("vm", "rm", "prod")
    assert stored(home) == []


def usage_of(answer):
    """The cached tokens that an answer of any route reports."""
    assert answer.status_code == 200, answer.text
    body = answer.json()
    usage = body.get("usage", {})
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    if details:
        return details["cached_tokens"]
    return usage["cache_read_input_tokens"] if usage else body["timings"]["cache_n"]


def routes(text):
    turns = [{"role": "user", "content": text}]
    return {
        "/v1/chat/completions": {"messages": turns, "max_tokens": 1},
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/v1/messages": {"messages": turns, "max_tokens": 1},
        "/completion": {"prompt": text, "n_predict": 1},
    }


def test_no_field_on_any_route_reaches_another_keys_prompt(home):
    owner, *others = (add_key(home, name) for name in "abcd")
    with home.serve(MODEL, *PROCESS, "--parallel", "2") as server:

        def cached(key, path, body):
            return usage_of(server.http.post(path, json=body, headers=bearer(key)))

        for path in routes(""):
            body = routes(path + system(path)[:200])[path]
            assert cached(owner, path, body) < 30
            for key, slot in zip(others, [0, 1, -1], strict=True):
                named = {"id_slot": slot, "cache_prompt": True, "n_cache_reuse": 1}
                # A key's own earlier prompts share only the template's opening with this one.
                assert cached(key, path, body | named | {"extra_params": named}) < 30, path
            assert cached(owner, path, body) > 30, path


@pytest.mark.parametrize("driver", ["process", "native"])
def test_a_second_key_gets_no_hit_while_the_first_still_does(home, driver):
    a, b, c = (add_key(home, name) for name in "abc")
    with home.serve(MODEL, "--driver", driver, "--parallel", "2") as server:
        assert [ask(server, "s", key)[0] for key in (a, b)] == [0, 0]
        assert hits(server, "s", a) == "s"
        # A request that fails, or is empty, must not make the slot that it was given its key's.
        for body in ({"prompt": [1] * 9000}, {"prompt": []}, {"prompt": ""}):
            answer = server.http.post("/completion", json=body, headers=bearer(c))
            assert answer.json().get("tokens_cached", 0) < LENGTH
        assert ask(server, "s", c)[0] == 0
        ask(server, "t", b, n=2)
        assert [hits(server, "t", key) for key in (a, c)] == ["", ""]


def test_a_request_that_is_refused_costs_no_one_a_prompt(home):
    with home.serve(MODEL, *PROCESS, "--prompt-cache", "0") as server:
        hits(server, "ab")
        assert server.complete("Hi", 1, n=129).status_code == 400
        assert server.complete("Hi", 1, samplers="k" * 5000).status_code == 400
        assert server.http.post("/v1/embeddings", json={"input": "Hi"}).status_code != 200
        assert hits(server, "ab") == "ab"


def test_no_guest_that_has_served_a_revoked_key_is_kept_on_disk(home):
    def state():
        return [row["state"] for row in home.json("ps")]

    a, b, c = (add_key(home, name) for name in "abc")
    with home.serve("--idle", "1s") as server:
        for key in (a, c):
            hits(server, "s", key)
        wait_until(lambda: state() == ["suspended"], "the suspension")
        home.run("key", "rm", "a")
        assert (state(), len(stored(home))) == ([], 1)
        body = {"model": NAME, "prompt": system("t"), "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body, headers=bearer(b)):
            home.run("key", "rm", "b")
        wait_until(lambda: state() == [], "the VM to stop")
        assert (len(stored(home)), hits(server, "s", c)) == (1, "s")


def test_a_suspended_vm_gets_the_slots_that_it_would_boot_with(home):
    with home.serve("--idle", "1s", "--parallel", "2") as server:
        ask(server, "a")
        wait_until(lambda: server.status()["state"] == "suspended", "the suspension")
    with home.serve(MODEL) as server:
        assert (server.status()["parallel"], server.status()["warnings"]) == (4, [])


def test_keys_that_ask_at_once_and_hang_up_never_hit_each_others(home):
    keys = [add_key(home, f"key {number}") for number in range(5)]
    with home.serve(MODEL, *PROCESS, "--parallel", "2") as server, ThreadPoolExecutor(5) as pool:

        def guess(number):
            """Each key sends every prompt once, so any hit would be on another key's."""
            found = []
            for agent in "abcd":
                body = {"prompt": system(agent)[:120], "n_predict": 1}
                if number == 0:
                    with server.meanwhile(body | {"n_predict": 500}, bearer(keys[0])):
                        continue
                answer = server.http.post("/completion", json=body, headers=bearer(keys[number]))
                found.append(usage_of(answer))
            return found

        assert {count for found in pool.map(guess, range(5)) for count in found} == {0}


def test_a_clone_serves_its_prompts_only_to_their_keys(home):
    a, b = add_key(home, "a"), add_key(home, "b")
    home.run("vm", "create", "prod", "--model", MODEL)
    with home.serve("prod") as server:
        ask(server, "s", a, model="prod")
        assert "prompts in it are copied" in home.run("vm", "clone", "prod", "other").stderr
        assert ask(server, "s", b, model="other", id_slot=0)[0] == 0
        assert hits(server, "s", a, model="other") == "s"

        rates = {row["client"]: row["hit_rate"] for row in home.json("usage")}
        assert rates == {"a": pytest.approx(0.5, abs=0.01), "b": 0}
        metrics = server.http.get("/metrics", headers=bearer(a)).text
        assert 'nearmetal_cache_hit_ratio{client="a",vm="other"} 0.99' in metrics
        assert 'client="b"' not in metrics


def test_revoking_a_key_drops_its_prompts(home):
    a, b, c = (add_key(home, name) for name in "abc")
    with home.serve(MODEL, *PROCESS, *ONE_SLOT) as server:
        for key in (c, b, a):
            hits(server, "st", key)
        assert server.status()["cached_prompts"] == 5
        home.run("key", "rm", "a")
        assert server.status()["cached_prompts"] == 4
        assert ask(server, "t", add_key(home, "a"))[0] == 0
        assert hits(server, "s", home.run("key", "rotate", "b").stdout.strip()) == "s"
        home.run("key", "rm", "a")
    assert len(stored(home)) == 4
    home.run("key", "rm", "b")
    assert len(stored(home)) == 2
    with home.serve(MODEL, *PROCESS, *ONE_SLOT) as server:
        assert hits(server, "st", c) == "st"


@pytest.mark.parametrize(
    ("family", "driver"),
    [("mamba2", "process"), ("qwen35", "qemu"), ("lfm2", "process"), ("gemma3", "process")],
)
def test_recurrent_and_sliding_window_models_go_back_to_a_checkpoint(
    home, tmp_path, family, driver
):
    suites = subprocess.check_output([BINARY, "internal", "engine", "--conformance"], text=True)
    generate = [Path(suites.strip()) / "test-llama-archs", "--seed", "1", "--arch", f"^{family}$"]
    subprocess.run([*generate, "-o", tmp_path], check=True, capture_output=True)
    prompts = [random.Random(seed).choices(range(3, 100), k=150) for seed in range(2)]

    def turn(server, prompt, **more):
        answer = server.complete(prompt, 8, logprobs=1, **more).json()
        tokens = answer["choices"][0]["logprobs"]["content"]
        return answer["timings"]["cache_n"], [(it["id"], it["logprob"]) for it in tokens]

    with home.serve(min(tmp_path.glob("*.gguf")), "--driver", driver, *ONE_SLOT) as server:
        for prompt in prompts:
            turn(server, prompt)
        # The state is past the answer, so this takes a checkpoint from before the prompt's end.
        again = [turn(server, [*prompt[:-2], 5, 6, 7]) for prompt in prompts]
        for prompt, (cached, tokens) in zip(prompts, again, strict=True):
            assert cached > 140
            assert turn(server, [*prompt[:-2], 5, 6, 7], cache_prompt=False) == (0, tokens)


@pytest.mark.parametrize("attention", ["on", "off"], ids=["flash attention", "transposed values"])
def test_prompts_are_copied_from_and_to_a_gpu(home, engine, tmp_path, attention):
    folder = shutil.copytree(engine, tmp_path / "engine", symlinks=True)
    shutil.copy(ROOT / "target/release/libmock_gpu.so", folder / "libggml-cuda.so")
    flags = ["--engine", folder, "--ctx", "512", "--", "--flash-attn", attention]
    with home.serve(MODEL, *PROCESS, *ONE_SLOT, *flags) as server:
        assert "Computing on Mock GPU" in server.log.read_text()
        ask(server, "a")
        from_the_slot = ask(server, "a")
        ask(server, "b")
        assert ask(server, "a") == from_the_slot
        assert from_the_slot[0] > LENGTH
