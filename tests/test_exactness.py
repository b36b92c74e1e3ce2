"""On the engine's kernels, the device changes where the work is done, and not its result."""

import pytest
from tokenizers import Tokenizer

from harness import ENGINE, EXPONENTIAL_GRAMMAR, MODEL

PROMPT = "The history of the printing press begins"


def greedy(home, *settings):
    with home.serve(MODEL, *ENGINE, *settings) as server:
        return server.tokens(PROMPT, 128)


def test_128_greedy_tokens_and_their_probabilities_equal_natives_in_each_layout(home):
    native = {}
    for layout in ("--repack", "--no-repack"):
        native[layout] = greedy(home, "--driver", "native", "--", layout)
        assert greedy(home, "--driver", "qemu", "--", layout) == native[layout]
    assert greedy(home, "--driver", "process") == native["--repack"]
    # So the comparison does tell layouts apart, and the device does repack.
    assert native["--repack"] != native["--no-repack"]


def test_an_arm64_guest_has_natives_greedy_tokens_both_booted_and_resumed(home):
    with home.serve(MODEL, "--driver", "native") as server:
        native = [token for token, _ in server.tokens(PROMPT, 64)]
    for resumed in (False, True):
        with home.serve(MODEL, *ENGINE, "--arch", "arm64") as server:
            if resumed:
                # The driver's exception must unwind through code from another compiler.
                refusal = server.complete("Hi", 1, grammar=EXPONENTIAL_GRAMMAR, ignore_eos=False)
                assert refusal.json()["error"]["code"] == "grammar_too_complex"
            afresh = server.tokens(PROMPT, 64, cache_prompt=False)
            assert [token for token, _ in afresh] == native
            status = server.status()
            assert status["resumed"] == resumed
            assert status["device"]["graphs_run"] >= 64
            with open(f"/proc/{status['pids'][1]}/cmdline") as command:
                assert "qemu-system-aarch64" in command.read()


def test_seeded_sampling_equals_natives_in_its_tokens_and_its_candidates(home):
    def grammar(rule, **more):
        return {"ignore_eos": False, "grammar": f"root ::= {rule}", **more}

    person = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    people = {"type": "array", "minItems": 9, "items": person | {"required": ["name", "age"]}}
    budget = {"tokens": 1, "start_tag": " the", "end_tag": "Z", "message": "qz"}
    settings = [
        # The device's ranking is enough for these.
        {"top_k": 3},
        {"top_p": 1, "min_p": 0},
        {"logit_bias": [[40000, 14], [260, -3], [28, False]]},
        grammar("[^e]{500}"),
        # These take the whole row, and the grammars try only some of it.
        {"top_k": 100},
        grammar('([A-Z] [0-9] " "){99}', logit_bias=[[49, 3], [50, False]]),
        grammar('([α-ω] | "日本" | " é"){99}', top_p=1, min_p=0),
        grammar('("x" <[260]> [ a-z]{9} | " in" !<[28]>){99}'),
        {"ignore_eos": False, "json_schema": people},
        # These get no shortlist.
        {"repeat_penalty": 1.2},
        {"logit_bias": [[40000, 30], [40000, -30]]},
        {"top_k": 500},
        {"logit_bias": [[260, 99]], **{f"reasoning_budget_{k}": v for k, v in budget.items()}},
    ]
    common = {"temperature": 1.5, "seed": 3, "n_probs": 20, "post_sampling_probs": True}

    def sample(driver):
        with home.serve(MODEL, *ENGINE, "--driver", driver) as server:
            answers = [server.complete(PROMPT, 14, **common, **it).json() for it in settings]
        return [answer["choices"][0]["logprobs"]["content"] for answer in answers]

    native = sample("native")
    assert len({str(tokens) for tokens in native}) > 9
    assert min(len(tokens) for tokens in native) > 6
    assert "Z" in [token["token"] for token in native[-1]], "the budget forces its end"
    assert sample("qemu") == native


def test_a_decoded_token_is_one_round_trip_and_no_new_graph(vm):
    vm.greedy(PROMPT, 2)
    before = vm.status()["device"]
    vm.greedy(PROMPT, 100)
    after = vm.status()["device"]
    assert after["graphs_run"] - before["graphs_run"] == 100
    assert after["requests"] - before["requests"] == 100
    assert after["graphs_defined"] - before["graphs_defined"] <= 1
    assert after["ops_declined"] == 0


def test_weights_do_not_pass_through_the_guest(home, model_file):
    with home.serve(MODEL) as server:
        status = server.status()
        with open(f"/proc/{status['pids'][1]}/io") as counters:
            read_by_qemu = int(counters.readline().split()[1])
    image = sum(path.stat().st_size for path in home.cache.glob("kernels/*/kernel"))
    image += sum(path.stat().st_size for path in home.cache.glob("images/*/initramfs"))
    assert read_by_qemu - image < model_file.stat().st_size / 4
    assert status["device"]["bytes_written"] < 2**20


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_pretrained(MODEL)


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world! It's 2026; they've paid $1,234.56.",
        "def f(x):\n\treturn x ** 2  # square\r\n\n\n    pass   ",
        "naïve café — Ünïcödé, Ελληνικά, русский, 日本語, العربية",
        "👩‍👩‍👧 🇫🇷 🙂",
        "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>",
        " 12345678901234567890 1e-9 x86_64",
    ],
    ids=["prose", "code", "scripts", "emoji", "special", "digits"],
)
def test_the_converted_model_tokenizes_as_the_tokenizers_library_does(vm, tokenizer, text):
    tokens = vm.http.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
    assert tokens == tokenizer.encode(text).ids
