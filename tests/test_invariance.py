"""On our kernels, a token's log-probability depends on the tokens before it and on nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MODEL

# Past 512 tokens the engine's attention splits its keys among the threads.
PROMPT = [1000 + (number * number * 7919) % 9000 for number in range(530)]
OTHER = list(range(2000, 2090))
COUNT = 12
PROCESS = ("--driver", "process", "--ctx", "1024")


@pytest.fixture(scope="module")
def expected(vm):
    answer = vm.tokens(PROMPT, COUNT, cache_prompt=False)
    status = vm.status()
    assert status["kernels"] == "auto"
    assert status["instructions"] in ("AVX2", "AVX-512", "AVX-512 VNNI", "NEON")
    assert status["device"]["kernel_steps"] > 50 * status["device"]["engine_steps"]
    return answer


@pytest.mark.parametrize(
    "settings",
    [
        ("--threads", "1", "--", "--ubatch-size", "37"),
        ("--threads", "3", "--", "--no-repack"),
    ],
    ids=["one thread and small batches", "three threads and no pack"],
)
def test_threads_batches_and_the_pack_change_no_bit(home, expected, settings):
    with home.serve(MODEL, *PROCESS, *settings) as server:
        assert server.tokens(PROMPT, COUNT) == expected


def test_a_token_is_the_same_in_a_prompt_from_the_cache_or_decoded(vm, expected):
    vm.tokens(PROMPT[:500] + OTHER, 1)
    assert vm.tokens(PROMPT, COUNT) == expected
    # The tokens that were decoded one by one are now the end of a prompt.
    vm.tokens(PROMPT[:520] + OTHER[:1], 1)
    assert vm.tokens(PROMPT + [token for token, _ in expected[:-2]], 2) == expected[-2:]


@pytest.mark.parametrize("layout", ["--no-kv-unified", "--kv-unified"])
def test_other_clients_of_the_vm_change_no_bit(home, expected, layout):
    with home.serve(MODEL, *PROCESS, "--parallel", "3", "--", layout) as server:
        # In a unified cache the prompt gets the cells that this one leaves, among the others'.
        server.tokens(OTHER, 1, id_slot=0)
        with server.endless(MODEL), server.endless(MODEL):
            assert server.tokens(PROMPT, COUNT) == expected


def test_clients_that_sample_in_one_batch_each_get_their_own_tokens(vm):
    settings = [{"seed": 1}, {"seed": 2, "top_k": 100}, {"seed": 3, "logprobs": 2}]

    def sample(more):
        return vm.greedy("Once upon a time", 24, temperature=1.5, **more)

    alone = [sample(more) for more in settings]
    assert len(set(alone)) == len(settings)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(sample, settings)) == alone


def test_other_vms_change_no_bit(home, expected):
    for name in "ab":
        home.run("vm", "create", name, "--model", MODEL, *PROCESS)
    with home.serve("a", "b") as server, ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.tokens, PROMPT, COUNT, model=name) for name in "ab"]
        assert [answer.result() for answer in answers] == [expected] * 2


def test_a_quantised_cache_is_as_steady(home):
    def answer(*more):
        with home.serve(MODEL, *PROCESS, "--", "-ctk", "q8_0", "-ctv", "q8_0", *more) as server:
            return server.tokens(PROMPT[:90], COUNT)

    assert answer() == answer("--ubatch-size", "7")


def test_the_engines_kernels_would_fail_these_tests(home):
    with home.serve(MODEL, *PROCESS, "--kernels", "engine") as server:
        decoded = server.tokens(OTHER, 4)
        again = server.tokens(OTHER + [token for token, _ in decoded[:-1]], 1, cache_prompt=False)
        status = server.status()
    assert again[0][1] != decoded[-1][1]
    assert (status["kernels"], status["instructions"]) == ("engine", None)
    assert status["device"]["kernel_steps"] == 0
