"""A named VM's system prompt, template, adapter and draft model."""

import shutil
from pathlib import Path

import pytest

import ggufs
from clients import add_key, bearer
from harness import CANNOT_START, ENGINE, MODEL, NAME, QUESTION

pytest_plugins = ["remote_mock"]

QUICK = ("--model", MODEL, "--driver", "process", "--ctx", "1024")
SYSTEM = "Answer as a pirate would."
TEMPLATE = "{% for it in messages %}## {{ it.role }}\n{{ it.content }}\n{% endfor %}## assistant\n"
RENDERED = f"## system\n{SYSTEM}\n## user\n{QUESTION[0]['content']}\n## assistant"
LIST = "".join(
    f"{number}. The {word} is here.\n"
    for number, word in enumerate(["cat", "dog", "owl", "elk", "ant", "bee", "fox", "hen"])
)


@pytest.fixture
def home(new_home, model_file):
    """A home with a store of its own, since `prune` runs in it."""
    home = new_home()
    shared = (home.path / "models").resolve()
    (home.path / "models").unlink()
    shutil.copytree(shared, home.path / "models")
    return home


def chat(server, model, messages=QUESTION):
    answer = server.openai.chat.completions.create(
        model=model, messages=messages, max_tokens=6, temperature=0, logprobs=True
    )
    return answer.usage.prompt_tokens, [it.logprob for it in answer.choices[0].logprobs.content]


def test_the_environment_is_stored_by_hash_and_travels_with_snapshots(home, model_file):
    template, lora = home.path / "My template.jinja", home.path / "pirate.gguf"
    template.write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    ggufs.write_lora(lora, model_file)
    parts = ("--system", SYSTEM, "--template", template, "--lora", lora, "--draft", MODEL)
    home.run("vm", "create", "a", "--model", MODEL, "--ctx", "512", "--parallel", "1", *parts)
    template.unlink()
    lora.unlink()
    shown = home.json("vm", "show", "a")
    assert (shown["system"], shown["lora"]["name"]) == (SYSTEM, "pirate.gguf")
    assert shown["draft"]["model"]["name"] == NAME
    planned = [
        home.json("plan", it, "--ctx", "512", "--parallel", "1", "--bandwidth", "1GB/s")
        for it in ("a", MODEL)
    ]
    assert planned[0]["kv_bytes"] == 2 * planned[1]["kv_bytes"]

    with home.serve("a") as server:
        whole = chat(server, "a")
        assert whole[0] == server.complete(RENDERED, 1).json()["usage"]["prompt_tokens"]
        assert chat(server, "a", [{"role": "system", "content": "No"}, *QUESTION])[0] < whole[0]
        for route, field in (("messages", "messages"), ("responses", "input")):
            body = {
                field: QUESTION,
                "max_tokens" if route == "messages" else "max_output_tokens": 16,
            }
            usage = server.http.post(f"/v1/{route}", json=body).json()["usage"]
            assert usage["input_tokens"] + usage.get("cache_read_input_tokens", 0) == whole[0]
        assert server.complete("Hi", 1, lora=[{"id": 0, "scale": 0}]).status_code == 400

        # The guest has the model, the draft model and the adapter as disks, and nothing else.
        commands = (Path(f"/proc/{pid}/cmdline").read_text() for pid in server.status()["pids"])
        disks = [word for it in commands for word in it.split("\0") if "node-name=disk" in word]
        stored = [shown["model_path"], shown["draft"]["model"]["path"], shown["lora"]["path"]]
        assert [it.partition("filename=")[2].replace(",,", ",") for it in disks] == stored

        home.run("vm", "snapshot", "a", "whole")
        bare = ("--no-system", "--no-template", "--no-lora", "--no-draft", "--driver", "process")
        assert "`--lora pirate.gguf (" in home.run("vm", "set", "a", *bare).stderr
        assert server.tokens(RENDERED, 1)[0][1] != whole[1][0], "the adapter has had an effect"
        home.run("prune")
        home.run("vm", "clone", "a@whole", "b")
        assert chat(server, "b") == whole
        assert server.status("b")["resumed"]
    home.run("vm", "rm", "b")
    home.run("vm", "rm", "a@whole")
    home.run("prune")
    home.run("vm", "undo", "a")
    home.run("vm", "rm", "a")
    assert [it["kind"] for it in home.json("prune")["removed"]].count("blob") == 2


def test_an_adapter_gives_the_bits_that_it_gives_natively(home, model_file):
    lora = ggufs.write_lora(home.path / "lora.gguf", model_file)
    home.run("vm", "create", "ours", *QUICK, *ENGINE, "--lora", lora)
    home.run("vm", "clone", "ours", "native")
    home.run("vm", "set", "native", "--driver", "native")
    with home.serve() as server:
        assert server.tokens(LIST, 8, model="ours") == server.tokens(LIST, 8, model="native")
        assert server.status("ours")["device"]["ops_declined"] == 0


def test_what_could_not_start_is_refused_by_name(home, model_file):
    path = home.path.joinpath
    ggufs.write_lora(path("wide.gguf"), model_file, scale=2)
    ggufs.write_bert(path("bert.gguf"))
    path("broken.jinja").write_text("{% for it in messages %}{{ it }}")
    path("good.jinja").write_text(TEMPLATE)
    for flags, status, words in [
        (("--", "--lora", path("wide.gguf")), 2, "use --lora FILE"),
        (("--", "--chat_template_file", "x"), 2, "use --template FILE"),
        (("--", "-md", "x"), 2, "use --draft MODEL"),
        (("--", "--control-vector", "x"), 2, "no file but the VM's own"),
        (("--", "--top-pp", "1"), 1, "invalid argument: --top-pp"),
        (("--lora", path("wide.gguf")), 1, "do not fit"),
        (("--lora", model_file), 1, "does not say that it is a LoRA"),
        (("--lora", path("absent.gguf")), 1, "absent.gguf"),
        (("--draft", path("bert.gguf")), 1, "generate text"),
        (("--template", path("broken.jinja")), 1, "refuses the template"),
        (("--template", path("bert.gguf")), 1, "is no chat template"),
        (("--template", path("good.jinja"), "--", "--chat-template", "chatml"), 2, "leave one out"),
        (("--model", path("bert.gguf"), "--system", SYSTEM), 1, "a model for embedding"),
    ]:
        model = () if "--model" in flags else ("--model", MODEL)
        assert words in home.run("vm", "create", "a", *model, *flags, status=status).stderr
    assert home.json("vm", "ls") == []


def test_drafts_change_no_greedy_text_and_follow_a_prompt_through_the_cache(home):
    def ask(model, prompt):
        answer = server.complete(prompt, 24, model=model).json()
        return answer["choices"][0]["text"], answer["timings"]

    home.run("vm", "create", "plain", *QUICK)
    home.run("vm", "create", "drafted", *QUICK, "--parallel", "1", "--draft", MODEL)
    story = "Anna has a cat that is called Pirate, and a dog that is called Captain. " * 20
    with home.serve() as server:
        text, first = ask("drafted", story)
        assert text == ask("plain", story)[0]
        assert ask("drafted", LIST)[0] == ask("plain", LIST)[0]
        # A model guesses all of its own tokens, but only if it too has the prompt back.
        again, second = ask("drafted", story)
        assert (again, second["prompt_n"]) == (text, 1)
        assert 0 < first["draft_n"] == first["draft_n_accepted"] == second["draft_n_accepted"]
        assert second["draft_n"] == first["draft_n"]


@pytest.mark.parametrize("kind", ["ngram-mod", "ngram-cache"])
def test_n_gram_drafts_come_from_a_request_alone(home, kind):
    def drafted(key, prompt, model="ngrams"):
        server.http.headers.update(bearer(keys[key]))
        answer = server.complete(prompt, 12, model=model).json()
        return answer["timings"].get("draft_n", 0), answer["choices"][0]["text"]

    flags = ("--spec-type", kind, "--spec-ngram-mod-n-min", "1")
    home.run("vm", "create", "ngrams", *QUICK, "--parallel", "1", "--", *flags)
    home.run("vm", "create", "plain", *QUICK)
    keys = {name: add_key(home, name) for name in "ab"}
    with home.serve() as server:
        guess = LIST[: len(LIST) // 2]
        alone = drafted("b", guess)
        count, text = drafted("a", LIST * 2 + guess)
        assert count > 0
        assert text == drafted("a", LIST * 2 + guess, "plain")[1]
        assert drafted("b", guess) == alone


def test_a_remote_gets_the_system_prompt_of_run_or_of_the_vm_that_it_stands_in_for(home, mock):
    def sent():
        return mock.seen.pop(None)["body"]["messages"]

    home.run("remote", "add", "mock", "--url", mock.url, "--model", "big")
    home.run("run", "mock", "Hi", "--system", "- Be brief")
    assert [(it["role"], it["content"]) for it in sent()] == [
        ("system", "- Be brief"),
        ("user", "Hi"),
    ]

    home.run("vm", "create", "a", *QUICK, *CANNOT_START, "--system", SYSTEM, "--fallback", "mock")
    with home.serve() as server:
        server.openai.chat.completions.create(model="a", messages=QUESTION)
    assert sent() == [{"role": "system", "content": SYSTEM}, *QUESTION]
