"""The test hosts' root file systems, made from Debian 13's packages and kept in target/hosts."""

import hashlib
import shlex
import shutil
import subprocess
from pathlib import Path

from harness import ROOT

FOLDER = ROOT / "target/hosts"
USER, UID = "tester", 1000
PACKAGES = """systemd-sysv udev dbus dbus-user-session libpam-systemd polkitd login sudo kmod curl
    ca-certificates tiny-initramfs qemu-guest-agent linux-image-amd64 qemu-system-x86"""
USER_HOOKS = [
    f'chroot "$1" useradd --create-home --uid {UID} --shell /bin/bash {USER}',
    f'echo "{USER} ALL=NOPASSWD: ALL" >"$1/etc/sudoers.d/{USER}"',
]
BOOT_HOOKS = [
    'echo localhost >"$1/etc/hostname"',
    'echo "127.0.0.1 localhost" >"$1/etc/hosts"',
    'echo "share /mnt 9p ro,trans=virtio,msize=524288" >"$1/etc/fstab"',
    'chroot "$1" sh -c "mktirfs -o /initrd --include-modules=virtio_pci,virtio_blk,ext4'
    ' \\$(ls /lib/modules)"',
    'cp "$1"/boot/vmlinuz-* "$1/kernel"',
    "download /kernel kernel",
    "download /initrd initrd",
]
KUBERNETES = FOLDER / "kubernetes-1.34.3"
CLUSTER_PROGRAMS = (
    "kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl"
)
CLUSTER_PACKAGES = """systemd-sysv udev dbus kmod curl tiny-initramfs qemu-guest-agent
    linux-image-amd64 containerd containernetworking-plugins pigz iproute2 iptables nftables procps
    etcd-server docker-registry postgresql python3-grpcio"""


def bootstrap(arguments, *then):
    """The folder in which mmdebstrap, and then other commands, have run. They do so only once."""
    commands = [["mmdebstrap", *arguments], *then]
    folder = FOLDER / hashlib.sha256(repr(commands).encode()).hexdigest()[:12]
    if not folder.exists():
        partial = Path(f"{folder}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for command in commands:
            subprocess.run(command, cwd=partial, check=True)
        partial.rename(folder)
    return folder


def with_systemd(packages=PACKAGES, hooks=(*USER_HOOKS, *BOOT_HOOKS)):
    """A folder with the `disk.ext2`, `kernel` and `initrd` of an x86-64 host with no compiler."""
    arguments = ["--variant=apt", f"--include={','.join(packages.split())}"]
    arguments += [f"--customize-hook={hook}" for hook in hooks]
    grow = ["/sbin/resize2fs", "-f", "disk.ext2", "8G"]
    return bootstrap([*arguments, "trixie", "disk.ext2"], grow)


def with_kubernetes():
    """The same, with Kubernetes, a registry and PostgreSQL. None of those starts at boot."""
    programs = [KUBERNETES / name for name in CLUSTER_PROGRAMS.split()]
    programs.append(ROOT / "target/tools/helm")
    hooks = [f"copy-in {shlex.quote(str(it))} /usr/local/bin" for it in programs]
    hooks.append('chroot "$1" systemctl disable containerd etcd docker-registry postgresql')
    return with_systemd(CLUSTER_PACKAGES, [*hooks, *BOOT_HOOKS])


def bare_arm64():
    """A tar file with QEMU and BusyBox for arm64. Setting packages up would need an emulator."""
    packages = "--include=base-files,busybox-static,libstdc++6,qemu-system-arm"
    arguments = ["--variant=extract", "--architectures=arm64", packages, "trixie", "root.tar"]
    return bootstrap(arguments) / "root.tar"
