"""Our CUDA kernels under llama-server's own graphs, on an emulated card (tests/cuda)."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest

import ggufs
from harness import ENGINE, ROOT

PROMPT = "Once upon a time, in a village,"
PROCESS = ("--driver", "process", "--ctx", "512")
YARN = {"rope_scaling_type": gguf.RopeScalingType.YARN, "rope_scaling_factor": 4.0}
DRIVER = {"LD_LIBRARY_PATH": str(ROOT / "target/emulated/hopper")}


@pytest.fixture
def on_card(home):
    """A home whose commands find NVIDIA's driver, and no toolkit."""
    home.env |= DRIVER
    return home


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return ggufs.write_decoder(tmp_path_factory.mktemp("decoder") / "llama.gguf", "llama")


def assert_only_our_kernels_ran(server):
    status = server.status()
    assert (status["kernels"], status["instructions"]) == ("auto", "sm_90a")
    assert status["kernels_reason"] is None
    meter = status["device"]
    assert meter["kernel_steps"] == meter["graphs_run"] > 0, server.logs()
    assert meter["engine_steps"] == meter["graphs_moved"] == meter["ops_declined"] == 0


def assert_close(found, expected):
    assert len({token for token, _ in expected}) > 1
    assert found == [(token, pytest.approx(logprob, abs=0.02)) for token, logprob in expected]


@pytest.mark.parametrize(
    ("architecture", "more", "flags"),
    [
        ("llama", {}, ["--parallel", "1"]),
        ("qwen2", YARN, ["--", "--ubatch-size", "32"]),
        ("qwen3", {}, ["--", "--kv-unified"]),
    ],
)
def test_each_family_needs_only_the_driver_and_gives_what_a_cpu_gives(
    on_card, architecture, more, flags
):
    model = ggufs.write_decoder(on_card.path / "model.gguf", architecture, **more)
    with on_card.serve(model, *PROCESS, "--device", "cpu", *ENGINE, *flags) as server:
        expected = server.tokens(PROMPT, 8)
    with on_card.serve(model, *PROCESS, "--device", "cuda", *flags) as server:
        assert_close(server.tokens(PROMPT, 8), expected)
        assert_only_our_kernels_ran(server)


def test_an_answer_is_the_same_alone_beside_others_and_from_a_snapshot(on_card, llama):
    on_card.run("vm", "create", "a", "--model", llama, "--ctx", "512", "--parallel", "3")
    with on_card.serve("a") as server:
        alone = server.tokens(PROMPT, 10)
        with ThreadPoolExecutor() as pool:
            texts = ["A", PROMPT, PROMPT * 2]
            together = pool.map(lambda text: server.tokens(text, 10, cache_prompt=False), texts)
            assert list(together)[1] == alone
        # What was decoded is now computed in a prompt.
        assert server.tokens(PROMPT + server.greedy(PROMPT, 6), 4, cache_prompt=False) == alone[6:]
        on_card.run("vm", "snapshot", "a", "t")
        on_card.run("vm", "restore", "a", "t")
        assert server.tokens(PROMPT, 10) == alone
        assert server.status()["resumed"]
        assert_only_our_kernels_ran(server)


def test_vms_share_one_copy_on_the_card_which_no_device_can_reach(on_card, llama):
    settings = {"a": [], "b": ["--ctx", "256"], "alone": ["--executor", "private"]}
    for name, more in settings.items():
        on_card.run(
            "vm", "create", name, "--model", llama, "--driver", "process", *(more or PROCESS[2:])
        )
    with on_card.serve(*settings) as server:

        def ask(name):
            return server.tokens(PROMPT, 10, model=name, cache_prompt=False)

        expected = ask("alone")
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(ask, "ab")) == [expected] * 2
        a, b, alone = map(server.status, settings)
        assert a["device"]["graphs_shared"] > alone["device"]["graphs_shared"] == 0
        executors = [row["executor_process"]["pid"] for row in (a, b, alone)]
        assert executors[0] == executors[1] != executors[2]
        maps = [Path(f"/proc/{pid}/maps").read_text() for pid in (executors[0], a["pids"][0])]
        assert ["libcuda" in it for it in maps] == [True, False]


def test_a_shifted_cache_is_rotated_on_the_card(on_card, llama):
    def after_a_shift(server):
        server.tokens(f"Hello. {PROMPT}", 1)
        answer = server.complete(f"He{PROMPT} a", 4, n_cache_reuse=8, logprobs=1).json()
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > len(PROMPT)
        return [(it["id"], it["logprob"]) for it in answer["choices"][0]["logprobs"]["content"]]

    with on_card.serve(llama, *PROCESS, "--device", "cpu", "--parallel", "1") as server:
        expected = after_a_shift(server)
    with on_card.serve(llama, *PROCESS, "--parallel", "1") as server:
        assert_close(after_a_shift(server), expected)
        assert_only_our_kernels_ran(server)


@pytest.mark.parametrize(
    ("card", "flags", "reason"),
    [("0", ["--", "-ctk", "q8_0"], "as it is given -ctk"), ("2", [], "a driver from version 525")],
)
def test_what_our_kernels_lack_goes_to_ggml_and_ps_says_why(
    on_card, llama, engine, card, flags, reason
):
    on_card.env["CUDA_VISIBLE_DEVICES"] = card
    folder = shutil.copytree(engine, on_card.path / "engine", symlinks=True)
    shutil.copy(ROOT / "target/release/libmock_gpu.so", folder / "libggml-cuda.so")
    with on_card.serve(llama, *PROCESS, "--engine", folder, *flags) as server:
        server.greedy(PROMPT, 2)
        assert server.status()["kernels"] == "engine"
        assert reason in on_card.run("ps").stderr


def test_without_a_toolkit_such_a_model_falls_back_to_the_cpu_or_is_refused(on_card, llama):
    run = ["run", llama, "hi", *PROCESS, *ENGINE]
    assert "Computing on the CPU. " in on_card.run(*run, "--", "-n", "2").stderr
    assert "CUDA" in on_card.run(*run, "--device", "cuda", status=1).stderr


def test_a_fault_of_the_gpu_ends_the_vm_and_names_the_cause(on_card, llama):
    on_card.env["CUDA_VISIBLE_DEVICES"] = "1"
    with on_card.serve(llama, *PROCESS) as server:
        assert server.complete(PROMPT, 2).status_code >= 500
        assert "the GPU failed: unspecified launch failure" in server.cause()
        server.greedy("Hi", 2)
