"""The chart, on a real API server with its scheduler. No pod starts, since there is no kubelet."""

import json
import re

import pytest
import yaml

from tests.deploy.cluster import CHART, ROOT, Cluster
from trtd.config.loader import Origin, load

pytestmark = pytest.mark.deploy

FLEET = '[remote]\nurl = "s3://engines"\n[pool]\naddress = "temporal:7233"\n'
EVERYTHING = {
    "config": f'\ufeff{FLEET}[profiles.a]\r\nbatch = [1, 2, 8]  # "{{{{ .Values }}}}"\r\n',
    "image": {"tag": "1.0", "pullSecrets": ["registry"]},
    "envFromSecrets": ["hub", "123"],
    "secretFiles": ["tls"],
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "user": 1000650000,
    "modelsVolume": {"hostPath": {"path": "/srv/models"}},
    "metrics": {"page": True},
    "readyModels": ["a&b", "vision/*"],
    "podAnnotations": {"prometheus.io/scrape": "true"},
    "serviceAccountName": "default",
    "builders": {"enabled": True, "gpus": 0, "secretFiles": ["signing"]},
    "exampleConsumer": {"enabled": True, "model": 'it\'s: "a", b'},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


def strictly(cluster, manifests):
    flags = ("--dry-run=server", "--validate=strict", "--filename=-")
    return cluster.run("kubectl", "create", *flags, input=manifests)


def values_in_the_manual():
    return re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text())[1]


@pytest.mark.parametrize(
    "values",
    [
        lambda: "{}",
        values_in_the_manual,
        lambda: json.dumps(EVERYTHING),
        lambda: json.dumps({"config": FLEET, "builders": {"enabled": True}, "gpuNodeLabel": ""}),
        lambda: "{prepareHostPath: false, nodeSelector: {a: b}, gpu: {runtimeClassName: ''}}",
    ],
)
def test_strict_validation_passes_and_trtd_reads_the_configuration(cluster, values, tmp_path):
    (file := tmp_path / "values.yaml").write_text(values())
    cluster.output("helm", "lint", "--strict", CHART, "--values", file)
    manifests = cluster.output("helm", "template", "x" * 53, CHART, "--values", file)

    done = strictly(cluster, manifests)

    assert (done.returncode, done.stderr) == (0, "")
    assert "unknown field" in strictly(cluster, manifests.replace(" args:", " arg:")).stderr
    for one in filter(None, yaml.safe_load_all(manifests)):
        if one["kind"] == "ConfigMap":
            (tmp_path / "trtd.toml").write_text(one["data"]["config.toml"])
            config = load(Origin(str(tmp_path / "trtd.toml")))
            assert str(config.engines_dir) == "/var/lib/trtd/engines"


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("hostpath=/x", "hostpath"),
        ("hostPath=relative", "hostPath"),
        ("user=0", "user"),
        ("metrics.port=http", "port"),
        ("builders.enabled=true", "needs [remote] and [pool]"),
        ("exampleConsumer.enabled=true", "Set exampleConsumer.model"),
        ("config=[metrics]", "which the chart does"),
    ],
)
def test_a_wrong_value_is_refused_by_name(cluster, setting, said):
    done = cluster.run("helm", "template", CHART, "--set", setting)
    assert (done.returncode, said in done.stderr) == (1, True), done


@pytest.mark.parametrize(
    ("runtime", "device"), [("", "management.nvidia.com/gpu=all"), ("x", None)]
)
def test_with_no_runtime_class_the_daemon_asks_for_its_gpus_by_cdi(cluster, runtime, device):
    values = f"--set=gpu.runtimeClassName={runtime},podAnnotations.mine=kept"
    daemonset = cluster.output("helm", "template", CHART, "-s", "templates/daemonset.yaml", values)
    pod = yaml.safe_load(daemonset)["spec"]["template"]
    annotations, (container,) = pod["metadata"]["annotations"], pod["spec"]["containers"]
    assert annotations.get(f"nvidia.cdi.k8s.io/container.{container['name']}") == device
    assert annotations["mine"] == "kept"


def test_the_daemon_shares_a_node_with_a_consumer_that_has_its_only_gpu(cluster):
    cluster.create("RuntimeClass", {"name": "nvidia"}, "node.k8s.io/v1", handler="nvidia")
    room = {"cpu": "8", "memory": "32Gi", "pods": "10"}
    cluster.create("Node", {"name": "cpu"}, status={"capacity": room})
    cluster.create(
        "Node",
        {"name": "gpu", "labels": {"nvidia.com/gpu.present": "true"}},
        spec={"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
        status={"capacity": room | {"nvidia.com/gpu": "1"}},
    )
    values = EVERYTHING | {"builders": EVERYTHING["builders"] | {"nodeSelector": {"a": "b"}}}
    cluster.output("kubectl", "label", "node", "cpu", "a=b")

    cluster.output("helm", "install", "trtd", CHART, "--values=-", input=json.dumps(values))

    def scheduled():
        pods = json.loads(cluster.output("kubectl", "get", "pods", "--output=json"))["items"]
        return pods if sum("nodeName" in pod["spec"] for pod in pods) == 3 else None

    specs = {
        pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"]
        for pod in cluster.eventually(scheduled)
    }
    nodes = {component: spec["nodeName"] for component, spec in specs.items()}
    assert nodes == {"daemon": "gpu", "consumer": "gpu", "builder": "cpu"}
    (daemon,) = specs["daemon"]["containers"]
    assert daemon["readinessProbe"]["httpGet"]["path"] == "/readyz?model=a%26b&model=vision%2F%2A"
    assert specs["consumer"]["initContainers"][0]["args"][-1] == 'it\'s: "a", b'
    assert ["signing" in str(specs[part]) for part in ("daemon", "builder")] == [False, True]
    cluster.output("helm", "uninstall", "trtd")
