"""The Helm chart, under Helm's linter and Kubernetes's schemas. `make test-cluster` runs it."""

import json
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from clients import program
from harness import ROOT

CHART = ROOT / "charts/nearmetal"
DIGEST = "sha256:" + "ab" * 32
REFERENCE = f"registry.example.com/support@{DIGEST}"
LEAST = {
    "image": {"repository": "registry.example.com/nearmetal"},
    "environment": {"reference": REFERENCE},
    "keysSecret": "keys",
}
TEXT = 'Say "$(HOME)" or $$5: `id` \\ {{ . }} #é\n---\n<b>\'s'
MOST = {
    "image": LEAST["image"] | {"digest": DIGEST, "pullSecrets": ["123"]},
    "environment": {
        "reference": REFERENCE,
        "name": "true",
        "flags": ["--system", TEXT, "--ctx", 2097152],
        "pullSecret": "123",
        "plainHttp": True,
    },
    "keysSecret": "null",
    "ledgerSecret": "123",
    "caConfigMap": "123",
    "config": {"allowed_hosts": ["*.example.com"], "max_queue": 8, "memory_limit": "24GB"},
    "kvm": {"group": 0},
    "gpu": {"enabled": True},
    "service": {"type": "LoadBalancer", "sticky": True, "annotations": {"note": TEXT}},
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"},
    "podMonitor": {"enabled": True, "keySecret": "123", "labels": {"release": "1"}},
    "autoscaling": {"enabled": True},
    "podAnnotations": {"note": TEXT},
    "podLabels": {"team": "1", "app.kubernetes.io/name": "other"},
    "nodeSelector": {"gpu": "true"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "runtimeClassName": "nvidia",
    "priorityClassName": "high",
}


def helm(*args, values, status=0):
    command = [program("helm"), *args, CHART, "--namespace", "ai", "--values", "-"]
    done = subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def render(values):
    """The manifests, by their kinds."""
    manifests = yaml.safe_load_all(helm("template", "llm", values=values))
    return {manifest["kind"]: manifest for manifest in manifests}


def pod(values):
    return render(values)["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_the_chart_passes_the_linter_and_its_manifests_their_schemas(values):
    helm("lint", "--strict", values=values)
    manifests = render(values)
    kinds = {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
    if values is MOST:
        kinds.add("HorizontalPodAutoscaler")
        # Its schema is the Prometheus Operator's, and is not among Kubernetes's.
        (endpoint,) = manifests.pop("PodMonitor")["spec"]["podMetricsEndpoints"]
        assert endpoint["authorization"]["credentials"] == {"name": "123", "key": "key"}
    assert manifests.keys() == kinds
    # The oldest that the chart allows, and that of `make test-cluster`.
    for version in ("1.30", "1.34"):
        for manifest in manifests.values():
            kubernetes_validate.validate(manifest, version, strict=True)


def test_the_chart_is_of_this_release(home):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert home.run("--version").stdout.split() == ["nearmetal", chart["appVersion"]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"keysSecret": ""}, "keysSecret is required"),
        ({"image": {}}, "image.repository is required"),
        ({"environment": {}}, "environment.reference must be HOST/REPO@sha256"),
        ({"environment": {"reference": "example.com/a:v1"}}, 'it is "example.com/a:v1"'),
        ({"config": {"allow_anonymous_loopback": True}}, "allow_anonymous_loopback"),
        ({"replica": 3}, "replica"),
        ({"shutdown": {"graceSeconds": "2m"}}, "graceSeconds"),
        ({"podMonitor": {"enabled": True}}, "podMonitor.keySecret is required"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas must not be above"),
    ],
)
def test_a_bad_value_is_refused_by_name(change, words):
    assert words in helm("template", "llm", values=LEAST | change, status=1)


def test_devices_are_asked_for_only_through_their_plugins():
    sizes = {"cpu": 4, "memory": "8Gi"}
    for values, devices in [
        (LEAST, {"devices.kubevirt.io/kvm": 1}),
        (LEAST | {"kvm": {"resource": ""}, "gpu": {"enabled": True}}, {"nvidia.com/gpu": 1}),
    ]:
        spec = pod(values)["spec"]
        assert spec["containers"][0]["resources"]["limits"] == sizes | devices
        assert not any("hostPath" in volume for volume in spec["volumes"])


def test_a_pod_may_wait_for_its_ledger_but_not_when_it_is_only_restarted():
    for values, seconds in [(LEAST, 160), (MOST, 160 + 86400)]:
        spec = pod(values)["spec"]
        assert spec["terminationGracePeriodSeconds"] == seconds
        assert spec["containers"][0]["livenessProbe"]["terminationGracePeriodSeconds"] == 160


def test_text_stays_text():
    template = pod(MOST)
    assert template["metadata"]["annotations"]["note"] == TEXT
    assert template["metadata"]["labels"]["app.kubernetes.io/name"] == "nearmetal"
    # The kubelet makes each $$ a $ again.
    flags = ["--system", TEXT.replace("$", "$$"), "--ctx", "2097152"]
    assert template["spec"]["initContainers"][0]["args"] == ["true", REFERENCE, *flags]


def test_only_a_change_of_settings_replaces_the_pods():
    assert pod(LEAST) == pod(LEAST | {"replicas": 3, "service": {"sticky": True}})
    assert pod(LEAST) != pod(LEAST | {"config": {"max_queue": 8}})
    assert "replicas" not in render(MOST)["Deployment"]["spec"]


def test_the_gateway_takes_the_config_and_answers_to_the_names_of_its_service(home):
    text = render(MOST)["ConfigMap"]["data"]["config.toml"]
    assert tomllib.loads(text)["max_queue"] == 8
    (home.path / "config.toml").write_text(text.replace('"10s"', '"0s"'))
    service = ["llm-nearmetal", "llm-nearmetal.ai:8080", "llm-nearmetal.ai.svc.cluster.local."]
    with home.serve() as server:
        hosts = [*service, "llm.example.com", "llm-nearmetal.ai.svc.example.org"]
        statuses = [server.http.get("/health", headers={"Host": it}).status_code for it in hosts]
    assert statuses == [200, 200, 200, 200, 403]
