"""Kubernetes in the test host, with the chart's release `llm` in it."""

import contextlib
import json
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import yaml

import registries
from harness import ROOT

from . import machine, roots

CHART = ROOT / "charts/nearmetal"
NODE = "192.0.2.1"
REGISTRY = f"{NODE}:5000"
NAME = "llm-nearmetal"
# By the test host's slow clock, and so just within the time for one command.
TIMEOUT = "--timeout=220s"


def push_images(registry):
    """Pushes the image, and its files again as the image that holds a pod's namespaces."""
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    archive = ROOT / f"target/image/nearmetal-{version}-oci.tar"
    copy = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
    pause = ["--config.entrypoint", "sleep", "--config.cmd", "infinity"]
    for command in [
        [*copy, f"oci-archive:{archive}", f"docker://{registry.host}/nearmetal:{version}"],
        [*copy, f"oci-archive:{archive}", "oci:layout:pause"],
        ["umoci", "config", "--image", "layout:pause", *pause],
        [*copy, "oci:layout:pause", f"docker://{registry.host}/pause"],
    ]:
        subprocess.run(command, cwd=registry.folder, check=True)


def write_node_files(folder):
    """Fills `folder` for `node/start`."""
    shutil.copytree(Path(__file__).with_name("node"), folder)
    registries.certificate(folder, NODE)
    token = secrets.token_hex()
    trusted = "/etc/cluster/certificate.pem"
    server = {"server": f"https://{NODE}:6443", "certificate-authority": trusted}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "htpasswd").write_text(f"{registries.HTPASSWD}\n")
    (folder / "login").write_text(f"{registries.USER}:{registries.PASSWORD}")
    (folder / "password").write_text(secrets.token_hex())


class Cluster:
    def __init__(self, host):
        self.host, self.share = host, host.folder / "share"
        self.values = {}

    def run(self, *command, status=0):
        return self.host.root(f"HOME=/root {shlex.join(map(str, command))}", status)

    def kubectl(self, *args, status=0):
        return self.run("kubectl", *args, status=status)

    def apply(self, kind, name, data, **more):
        """Makes or changes a Secret or a ConfigMap."""
        field = "stringData" if kind == "Secret" else "data"
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: data}
        (self.share / "manifest.json").write_text(json.dumps(manifest | more))
        self.kubectl("apply", "--validate=false", "--filename", "/mnt/manifest.json")

    def deploy(self, **changes):
        """Installs or upgrades the release, and returns its pods once they alone are left."""
        self.values |= changes
        (self.share / "values.json").write_text(json.dumps(self.values))
        self.run("helm", "upgrade", "--install", "llm", "/mnt/chart", "--values=/mnt/values.json")
        return self.settle()

    def settle(self):
        self.kubectl("rollout", "status", f"deployment/{NAME}", TIMEOUT)
        pods = self.pods()
        if leaving := [pod for pod in pods if pod.is_leaving]:
            self.kubectl("wait", "--for=delete", TIMEOUT, *(f"pod/{pod.name}" for pod in leaving))
        return [pod for pod in pods if not pod.is_leaving]

    def pods(self):
        items = json.loads(self.kubectl("get", "pods", "--output=json"))["items"]
        return [Pod(self, item) for item in items]

    def service(self):
        return self.kubectl("get", "service", NAME, "--output=jsonpath={.spec.clusterIP}")

    def clients(self, address, bodies, *flags, client="app"):
        """The command line of `node/clients.py`."""
        who = ["--client", client, "--host", f"{NAME}.default.svc.cluster.local:8080"]
        return ["python3", "/etc/cluster/clients.py", address, json.dumps(bodies), *who, *flags]

    def ask(self, *args, **more):
        """Runs clients to their end, and returns what they have logged."""
        return entries(self.run(*self.clients(*args, **more)))

    @contextlib.contextmanager
    def meanwhile(self, address, bodies, *flags):
        """Runs clients in the background. Once this ends, its list has what they have logged."""
        log, logged = f"/run/{secrets.token_hex(4)}", []
        command = self.clients(address, bodies, *flags, "--log", log)
        self.host.root(f"rm -f /run/stop; flock {log} {shlex.join(command)} &>{log}.errors &")
        yield logged
        logged += entries(self.host.root(f"touch /run/stop; flock {log} cat {log} {log}.errors"))


class Pod:
    def __init__(self, cluster, item):
        self.cluster = cluster
        self.name, self.address = item["metadata"]["name"], item["status"].get("podIP")
        self.is_leaving = "deletionTimestamp" in item["metadata"]
        (self.container,) = item["status"].get("containerStatuses", [None])

    def run(self, *command, status=0):
        return self.cluster.kubectl("exec", self.name, "--", *command, status=status)

    def nearmetal(self, *args):
        return json.loads(self.run("nearmetal", *args, "--json"))

    def cgroup(self):
        """The folder of the gateway's container in the node's cgroups."""
        name = f"*{self.container['containerID'].partition('//')[2]}*"
        return self.cluster.run("find", "/sys/fs/cgroup", "-name", name).strip()

    def metrics(self):
        key = (self.cluster.share / "cluster/secrets/prometheus").read_text()
        text = self.cluster.run("curl", "-fsS", "--oauth2-bearer", key, self.url("/metrics"))
        lines = (line.rpartition(" ") for line in text.splitlines() if line[0] != "#")
        return {series.removeprefix("nearmetal_"): float(value) for series, _, value in lines}

    def url(self, path):
        return f"http://{self.address}:8080{path}"


def entries(log):
    return [json.loads(line) for line in log.splitlines()]


@contextlib.contextmanager
def running(folder):
    """The cluster, whose registry serves what is in `folder/share/registry`."""
    share = folder / "share"
    write_node_files(share / "cluster")
    shutil.copytree(CHART, share / "chart")
    with machine.running(roots.with_kubernetes(), folder) as host:
        host.root("/mnt/cluster/start")
        yield Cluster(host)
