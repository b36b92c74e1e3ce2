"""The arm64 tarball, for a normal user, under KVM on an emulated arm64 host."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import ROOT

from . import roots

QEMU = """qemu-system-aarch64 -nodefaults -nic none -display none -serial stdio -no-reboot -m 4G
    -machine virt,virtualization=on,gic-version={gic} -cpu {cpu} -accel tcg,tb-size=1024
    -kernel root/share/kernel -initrd initramfs -append panic=-1"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    """A folder with an initramfs that holds the whole host. Its kernel is the guest's."""
    folder = tmp_path_factory.mktemp("arm64")
    root = folder / "root"
    (root / "share").mkdir(parents=True)
    subprocess.run(["tar", "xf", roots.bare_arm64(), "--exclude=./dev"], cwd=root, check=True)
    (package,) = (ROOT / "target/dist").glob("*-aarch64-linux.tar.gz")
    shutil.copy(package, root / "share/package.tar.gz")
    shutil.copy(tiny, root / "share/tiny.gguf")
    shutil.copy(Path(__file__).with_name("arm64-init"), root / "init")
    script = """tar xOf share/package.tar.gz --wildcards '*/kernel/kernel' >share/kernel
        chmod -R a+rX . && find . | cpio --create --quiet --format newc --owner 0:0 >../initramfs"""
    subprocess.run(["bash", "-ec", script], cwd=root, check=True)
    return folder


@pytest.mark.parametrize(
    ("cpu", "gic"), [("cortex-a76", 2), ("neoverse-n1", 3)], ids=["a Raspberry Pi 5", "a server"]
)
def test_a_vm_and_its_clone_answer_on_kvm_with_either_kernels(folder, cpu, gic):
    command = QEMU.format(cpu=cpu, gic=gic).split()
    console = subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL, timeout=1800)
    print(console := console.decode(errors="replace"))
    *answers, ps, doctor = map(json.loads, re.findall(r"^result: (.*)", console, re.MULTILINE))
    tokens = {it["model"]: it["choices"][0]["logprobs"]["content"] for it in answers}
    rows = {it["name"]: (it["accel"], it["kernels"], it["resumed"], it["warnings"]) for it in ps}
    for name, kernels in [("auto", "engine"), ("own", "auto")]:
        assert len(tokens[name]) == 4
        assert tokens[f"{name}-clone"] == tokens[name]
        assert rows[name] == ("kvm", kernels, False, [])
        assert rows[f"{name}-clone"] == ("kvm", kernels, True, [])
    checks = {check["name"]: check["ok"] for check in doctor["checks"]}
    assert [checks[name] for name in ("accelerator", "seccomp", "Landlock")] == [True] * 3
