"""The image and the chart on Kubernetes, with two replicas whose guests run on KVM.

Each test goes on from the one before.
"""

import json
import re
import shutil
import subprocess

import pytest

import registries
from clients import add_key
from harness import ROOT, Home, share_builds, wait_until

from . import cluster as kubernetes
from .cluster import NAME, NODE, REGISTRY, TIMEOUT, entries
from .machine import PROMPT, TOKENS

SYSTEM = 'Say "$(HOME)" or $$5, and `id` \\ #é'
WHOLE = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
STREAM = WHOLE | {"max_tokens": 40, "stream": True, "stream_options": {"include_usage": True}}
ANSWERED = 'requests_total{client="app",outcome="ok",vm="tiny"}'
DATABASE = "postgresql@17-main"
MEMORY = 1 << 30
WAIT = 600


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "share").mkdir()
    return folder


@pytest.fixture(scope="module")
def laptop(tiny, tmp_path_factory):
    """The home on this machine in which the environment and the keys are made."""
    home = Home(tmp_path_factory.mktemp("laptop"), share_builds(tmp_path_factory.mktemp("cache")))
    (home.cache / "hypervisor-failure").write_text("the test wants none")
    # Without a template, `ps` would warn of that.
    template = home.path / "template"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    settings = ["--template", template, "--ctx", "512", "--parallel", "2", "--device", "cpu"]
    home.run("vm", "create", "prod", "--model", tiny, *settings)
    return home


@pytest.fixture(scope="module")
def tokens(laptop):
    with laptop.serve("prod") as server:
        return server.tokens(PROMPT, TOKENS)


@pytest.fixture(scope="module")
def references(folder, laptop, tokens):
    """Two versions of the environment, by their contexts, as the cluster's registry has them."""
    references = {}
    with registries.registry(folder / "share/registry") as registry:
        kubernetes.push_images(registry)
        for ctx in (512, 2048):
            laptop.run("vm", "set", "prod", "--ctx", str(ctx))
            pinned = laptop.run("vm", "push", "prod", f"{registry.host}/prod:{ctx}").stdout.strip()
            references[ctx] = pinned.replace(registry.host, REGISTRY)
    return references


def share_key(cluster, laptop, name, secret):
    """Gives the clients a secret, and the pods the keys."""
    (cluster.share / "cluster/secrets").mkdir(exist_ok=True)
    (cluster.share / "cluster/secrets" / name).write_text(secret)
    cluster.apply("Secret", "keys", {"keys.json": (laptop.path / "keys.json").read_text()})


@pytest.fixture(scope="module")
def cluster(folder, laptop, references):
    with kubernetes.running(folder) as cluster:
        cluster.kubectl(
            "label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted"
        )
        files = cluster.share / "cluster"
        login = json.dumps({"auths": {REGISTRY: {"auth": registries.BASIC}}})
        kind = "kubernetes.io/dockerconfigjson"
        cluster.apply("Secret", "registry", {".dockerconfigjson": login}, type=kind)
        cluster.apply("ConfigMap", "ca", {"ca.crt": (files / "certificate.pem").read_text()})
        url = f"postgres://ledger:{(files / 'password').read_text()}@{NODE}/ledger"
        cluster.apply("Secret", "ledger", {"url": url})
        for name, *options in [("app",), ("old",), ("prometheus", "--monitor")]:
            share_key(cluster, laptop, name, add_key(laptop, name, *options))
        cluster.values = {
            "image": {"repository": f"{REGISTRY}/nearmetal", "pullSecrets": ["registry"]},
            "keysSecret": "keys",
            "ledgerSecret": "ledger",
            "caConfigMap": "ca",
            "kvm": {"group": int(cluster.run("stat", "--format=%g", "/dev/kvm"))},
            "resources": {
                "limits": {"cpu": 1, "memory": MEMORY},
                "requests": {"cpu": "100m"},
            },
            "shutdown": {"delaySeconds": 5},
        }
        yield cluster
        cluster.kubectl("get", "events")
        cluster.kubectl("logs", "--selector=app.kubernetes.io/name", "--all-containers", "--prefix")


def environment(reference):
    flags = ["--system", SYSTEM]
    return {"reference": reference, "name": "tiny", "flags": flags, "pullSecret": "registry"}


def assert_serves_on_kvm(cluster, pod, tokens, ctx):
    (entry,) = cluster.ask(pod.address, [WHOLE | {"logprobs": 1}])
    assert [(it["id"], it["logprob"]) for it in entry["logprobs"]["content"]] == tokens
    (row,) = pod.nearmetal("ps")
    assert (row["driver"], row["accel"], row["ctx"], row["warnings"]) == ("qemu", "kvm", ctx, [])


def errors(logged):
    return [entry for entry in logged if "error" in entry]


def test_both_replicas_answer_as_the_machine_that_made_the_environment(cluster, references, tokens):
    pods = cluster.deploy(environment=environment(references[512]))
    assert len(pods) == 2
    for pod in pods:
        assert_serves_on_kvm(cluster, pod, tokens, 512)
        assert pod.metrics()['vm_kv_cache_capacity_tokens{vm="tiny"}'] == 2 * 512
    assert pods[0].nearmetal("vm", "show", "tiny")["system"] == SYSTEM


def test_a_pod_has_no_privilege_and_its_processes_are_jailed(cluster):
    pod = cluster.pods()[0]
    show = 'for p in $(cat "$0/cgroup.procs"); do cat /proc/$p/status; echo; done'
    found = cluster.run("sh", "-c", show, pod.cgroup()).strip().split("\n\n")
    statuses = [dict(re.findall(r"(\w+):\t(.*)", status)) for status in found]
    for status in statuses:
        assert set(status["Uid"].split()) == {"10001"}
        assert (int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, "1")
    # Each has the runtime's filter. The device, QEMU and the executor have ours on top.
    filters = {int(it["NSpid"].split()[-1]): it["Seccomp_filters"] for it in statuses}
    (row,) = pod.nearmetal("ps")
    jailed = [*row["pids"], row["executor_process"]["pid"]]
    assert [filters.pop(pid) for pid in jailed] == ["2"] * 3
    assert list(filters.values()) == ["1"] * 2
    assert pod.run("cat", "/proc/1/comm") == "tini\n"
    assert re.search(r"^overlay / overlay ro,", pod.run("cat", "/proc/mounts"), re.MULTILINE)
    pod.run("sh", "-c", "command -v cc c++ cmake", status=127)
    checks = {check["name"]: check["ok"] for check in pod.nearmetal("doctor")["checks"]}
    assert [checks[name] for name in ("accelerator", "seccomp", "Landlock")] == [True] * 3


def test_the_jail_passes_its_own_tests_in_a_pod(cluster):
    """/proc does not show Landlock, so a jailed process must try what it may not do."""
    build = "cargo test --release --locked --package jail --test confinement --no-run"
    command = [*build.split(), "--message-format=json"]
    built = entries(subprocess.check_output(command, cwd=ROOT, text=True))
    pod = cluster.pods()[0]
    for artifact in (it for it in built if it.get("executable")):
        name = artifact["target"]["name"]
        shutil.copy(artifact["executable"], cluster.share / name)
        cluster.kubectl("cp", f"/mnt/{name}", f"{pod.name}:/tmp")
    report = pod.run("env", "JAIL_PROBE=/tmp/jail-probe", "/tmp/confinement")
    assert "test reads_only_what_is_granted ... ok" in report


def test_a_replica_sizes_itself_from_its_memory_limit(cluster):
    pod = cluster.pods()[0]
    (row,) = pod.nearmetal("ps")
    limits = pod.run("cat", f"/proc/{row['pids'][0]}/limits")
    # The device may have half of the memory, 2 GiB to work in, and 8 MiB for its thread.
    assert int(re.search(r"data size +(\d+)", limits)[1]) == MEMORY // 2 + (2 << 30) + (8 << 20)
    # It measures the bandwidth on a buffer that is otherwise as large as the pod.
    assert pod.nearmetal("plan", "tiny")["machine"]["memory"]["total_bytes"] == MEMORY
    assert int(pod.run("cat", "/sys/fs/cgroup/memory.peak")) < 0.9 * MEMORY


def test_a_request_needs_a_key_and_a_changed_secret_needs_no_restart(cluster, laptop):
    pods = cluster.pods()
    status = ["curl", "-s", "-o", "/dev/null", "-w", "%{http_code}", pods[0].url("/v1/models")]
    assert cluster.run(*status) == "401"
    assert cluster.run(*status, "--header", "Host: example.com") == "403"
    pods[0].run("nearmetal", "key", "rm", "old", status=1)
    assert "Read-only file system" in cluster.host.stderr

    laptop.run("key", "rm", "old")
    share_key(cluster, laptop, "new", add_key(laptop, "new"))
    # A change of a pod has the kubelet look now, and not in a minute.
    cluster.kubectl("annotate", "pods", "--all", "keys=new")

    def status_of(pod, client):
        return cluster.ask(pod.address, [WHOLE], client=client)[0]["status"]

    for pod in pods:
        wait_until(lambda pod=pod: status_of(pod, "new") == 200, "the new key", WAIT)
        assert status_of(pod, "old") == 401
    assert [pod.container for pod in cluster.pods()] == [pod.container for pod in pods]


def test_the_service_spreads_connections_unless_it_is_sticky(cluster):
    def spread():
        """How many of one client's 24 connections each pod gets."""
        before = [pod.metrics()[ANSWERED] for pod in pods]
        logged = cluster.ask(service, [WHOLE | {"max_tokens": 1}], "--requests=24", "--reconnect")
        assert errors(logged) == []
        return sorted(pod.metrics()[ANSWERED] - was for pod, was in zip(pods, before, strict=True))

    pods, service = cluster.pods(), cluster.service()
    assert spread()[0] > 0
    cluster.deploy(service={"sticky": True})
    wait_until(lambda: "--rcheck" in cluster.run("iptables-save"), "kube-proxy", WAIT)
    assert spread() == [0, 24]


def test_a_rolling_upgrade_under_load_fails_no_request(cluster, references, tokens):
    old = cluster.pods()
    load = ["--clients=3", "--until=/run/stop"]
    with cluster.meanwhile(cluster.service(), [WHOLE, STREAM], *load) as logged:
        new = cluster.deploy(environment=environment(references[2048]))
        moved = sum(pod.metrics().get(ANSWERED, 0) for pod in new)
    print(f"{len(logged)} requests, at least {moved:.0f} of them to the new pods")
    assert errors(logged) == []
    assert len(logged) > moved > 0
    assert len({pod.name for pod in old + new}) == 4
    for pod in new:
        assert_serves_on_kvm(cluster, pod, tokens, 2048)


def test_a_killed_pod_s_callers_get_an_error_and_it_comes_back(cluster, tokens):
    def evict(pod, status):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        (cluster.share / "eviction.json").write_text(json.dumps(eviction))
        path = f"/api/v1/namespaces/default/pods/{pod.name}/eviction?dryRun=All"
        cluster.kubectl("create", "--raw", path, "--filename=/mnt/eviction.json", status=status)

    victim, other = cluster.pods()
    evict(other, status=0)
    cgroup, active = victim.cgroup(), 'vm_active_requests{vm="tiny"}'
    endless = [body | {"max_tokens": 2000} for body in (WHOLE, STREAM)]
    with cluster.meanwhile(victim.address, endless, "--clients=2") as logged:
        wait_until(lambda: victim.metrics()[active] == 2, "the requests", WAIT)
        cluster.host.root(f"echo 1 >{cgroup}/cgroup.kill")
    assert len(errors(logged)) == 2
    assert not any("Timeout" in entry["error"] for entry in logged)

    cluster.kubectl("wait", f"pdb/{NAME}", "--for=jsonpath={.status.currentHealthy}=1", TIMEOUT)
    evict(other, status=1)
    assert "disruption budget" in cluster.host.stderr
    assert errors(cluster.ask(cluster.service(), [WHOLE], "--clients=4")) == []

    pods = cluster.settle()
    assert [pod.container["restartCount"] for pod in pods] == [1, 0]
    assert_serves_on_kvm(cluster, pods[0], tokens, 2048)


def test_a_pod_that_is_deleted_while_the_database_is_away_waits_for_it(cluster):
    """The next test finds its requests in the ledger."""
    pod = cluster.pods()[0]
    cluster.run("systemctl", "stop", DATABASE)
    assert errors(cluster.ask(pod.address, [WHOLE], "--requests=3")) == []
    cluster.kubectl("delete", "pod", pod.name, "--wait=false")
    wait_until(lambda: "3 requests wait" in cluster.kubectl("logs", pod.name), "its stop", WAIT)
    # Its successor starts and answers without the database too.
    cluster.kubectl("rollout", "status", f"deployment/{NAME}", TIMEOUT)
    for other in (it for it in cluster.pods() if not it.is_leaving):
        assert errors(cluster.ask(other.address, [WHOLE])) == []
    assert [it.name for it in cluster.pods() if it.is_leaving] == [pod.name]
    cluster.run("systemctl", "start", DATABASE)
    assert len(cluster.settle()) == 2


def test_the_ledger_has_what_the_clients_counted(cluster):
    logged = entries(cluster.run("cat", "/var/log/clients.jsonl"))
    answered = [entry for entry in logged if "error" not in entry]
    counted = sorted(
        (it["id"], it["client"], it["usage"]["prompt_tokens"], it["usage"]["completion_tokens"])
        for it in answered
    )
    pod = cluster.pods()[1]

    def all_rows():
        rows = pod.nearmetal("requests", "--limit=100000")
        return len(rows) >= len(counted) and rows

    rows = wait_until(all_rows, "the last rows", 120)
    columns = ("id", "client", "input_tokens", "output_tokens")
    assert sorted(tuple(row[name] for name in columns) for row in rows) == counted
    (total,) = pod.nearmetal("usage", "--total")
    assert (total["requests"], total["output_tokens"]) == (
        len(counted),
        sum(it[3] for it in counted),
    )


def test_the_api_server_takes_the_autoscaler(cluster):
    cluster.deploy(autoscaling={"enabled": True})
    target = "--output=jsonpath={.spec.metrics[0].pods.metric.name}"
    metric = cluster.kubectl("get", "hpa", NAME, target).removeprefix("nearmetal_")
    assert f'{metric}{{vm="tiny"}}' in cluster.pods()[0].metrics()
