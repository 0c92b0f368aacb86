"""What the chart renders."""

import json
import subprocess

import pytest
import yaml

from gpulease_sandbox.programs import fetch_helm
from tests.chart.render import (
    CHART,
    MONITORING,
    Refused,
    parse,
    pod_of,
    render,
    render_text,
    scheduler_config_of,
    settings_of,
)
from tools.render_manifests import MANIFESTS, render_manifests

REPLICATED = ("scheduler", "webhook", "operator")
COMPONENTS = (*REPLICATED, "device-plugin")
ATTACH = "--set=scheduler.attach.enabled=true"


def test_helm_lint_passes():
    result = subprocess.run([fetch_helm(), "lint", "--strict", CHART, *MONITORING], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_two_renders_are_identical():
    assert render_text(ATTACH, *MONITORING) == render_text(ATTACH, *MONITORING)


def test_the_rendered_manifests_are_current():
    for name, text in render_manifests().items():
        assert parse((MANIFESTS / name).read_text()) == parse(text), "run `make manifests`"


@pytest.mark.parametrize("component", REPLICATED)
def test_a_service_has_two_replicas_a_budget_and_no_privileges(component):
    objects = render()
    deployment = objects["Deployment", f"gpulease-{component}"]["spec"]
    pod = deployment["template"]["spec"]

    assert deployment["replicas"] == 2
    assert objects["PodDisruptionBudget", f"gpulease-{component}"]["spec"]["selector"] == deployment["selector"]
    assert pod["securityContext"]["runAsNonRoot"]
    for container in pod["containers"]:
        assert {"livenessProbe", "readinessProbe"} <= container.keys()
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert container["securityContext"]["readOnlyRootFilesystem"]


def test_a_single_replica_gets_no_budget():
    assert ("PodDisruptionBudget", "gpulease-webhook") not in render("--set=webhook.replicas=1")


def test_a_changed_setting_replaces_every_pod():
    before, after = render(), render("--set=leases.retention=2h")
    assert all(pod_of(before, component) != pod_of(after, component) for component in COMPONENTS)


@pytest.mark.parametrize(
    ("option", "tag"),
    [
        ("--kube-version=1.31.2-eks-7f9249a", "v1.31.2"),
        ("--kube-version=v1.33.5+k3s1", "v1.33.5"),
        ("--kube-version=v1.30.100-akslts", "v1.30.0"),
        ("--set=scheduler.image.tag=v1.32.0", "v1.32.0"),
    ],
)
def test_the_scheduler_follows_the_version_of_the_cluster(option, tag):
    assert pod_of(render(option), "scheduler")["spec"]["containers"][0]["image"].endswith(f"/kube-scheduler:{tag}")


def test_the_extender_is_on_loopback_unless_it_is_attached():
    own, attached = render(), render(ATTACH)

    assert "--host=127.0.0.1" in pod_of(own, "scheduler")["spec"]["containers"][-1]["args"]
    assert ("Service", "gpulease-extender") not in own
    (extender,) = pod_of(attached, "scheduler")["spec"]["containers"]
    assert "--client-ca=/etc/gpulease-tls/ca.crt" in extender["args"]
    assert ("ClusterRoleBinding", "gpulease-kube-scheduler") in own.keys() - attached.keys()
    assert not any(scheduler_config_of(each)["extenders"][0]["ignorable"] for each in (own, attached))


@pytest.mark.parametrize(("platform", "prefix"), [("gpu-operator", "runtime.nvidia.com/gpu="), ("k3s", "")])
def test_ready_values_put_pods_and_plugin_on_the_nvidia_runtime(platform, prefix):
    objects = render(f"--values={CHART / f'values-{platform}.yaml'}")

    assert pod_of(objects, "device-plugin")["spec"]["runtimeClassName"] == "nvidia"
    assert settings_of(objects).items() >= {"runtimeClassName": "nvidia", "deviceNamePrefix": prefix}.items()


@pytest.mark.parametrize(
    ("platforms", "delivery"),
    [
        ("eks", "env"),
        ("aks", "env"),
        ("gke", "devices"),
        ("bottlerocket", "cdi"),
        ("toolkit-cdi", "cdi"),
        ("gpu-operator gpu-operator-nri", "cdi"),
    ],
)
def test_the_plugin_is_privileged_only_where_no_runtime_gives_it_the_cards(platforms, delivery):
    objects = render(*(f"--values={CHART / f'values-{each}.yaml'}" for each in platforms.split()))
    pod = pod_of(objects, "device-plugin")["spec"]
    (plugin,), (state,) = (
        pod["containers"],
        (each["hostPath"]["path"] for each in pod["volumes"] if each["name"] == "state"),
    )

    assert settings_of(objects)["delivery"] == delivery and "runtimeClassName" not in pod
    assert plugin["securityContext"].get("privileged", False) == (delivery != "env")
    assert f"--state-dir={state}" in plugin["args"] and {"name": "state", "mountPath": state} in plugin["volumeMounts"]


def test_the_plugin_gets_what_parking_needs_only_when_that_is_on():
    def rights(objects):
        (plugin,) = pod_of(objects, "device-plugin")["spec"]["containers"]
        context, has_job = plugin["securityContext"], ("Job", "gpulease-uninstall") in objects
        return context["capabilities"], context.get("privileged"), context.get("appArmorProfile"), has_job

    assert rights(render("--set=parking.enabled=false")) == ({"drop": ["ALL"]}, None, None, False)
    capabilities = {"drop": ["ALL"], "add": ["SYS_PTRACE", "DAC_OVERRIDE", "KILL"]}
    assert rights(render()) == (capabilities, None, {"type": "Unconfined"}, True)
    own_profile = "--set=devicePlugin.securityContext.appArmorProfile.type=RuntimeDefault"
    assert rights(render(own_profile))[2] == {"type": "RuntimeDefault"}


def test_devices_need_the_drivers_folder():
    with pytest.raises(Refused, match="set driverDir"):
        render("--set=delivery=devices")


def test_on_openshift_only_the_plugin_gets_an_scc_and_no_other_pod_names_its_user():
    objects = render(f"--values={CHART / 'values-openshift.yaml'}")
    scc, plugin = (
        objects["SecurityContextConstraints", "gpulease-device-plugin"],
        pod_of(objects, "device-plugin")["spec"],
    )

    assert scc["users"] == [f"system:serviceaccount:gpulease-system:{plugin['serviceAccountName']}"]
    assert scc["allowHostPID"] and {kind for each in plugin["volumes"] for kind in each} - {"name"} <= set(
        scc["volumes"]
    )
    assert all("runAsUser" not in pod_of(objects, each)["spec"]["securityContext"] for each in ("webhook", "operator"))
    assert ("SecurityContextConstraints", "gpulease-device-plugin") not in render()


def test_no_value_takes_the_plugin_to_a_node_that_has_not_opted_in():
    pod = pod_of(render("--set=devicePlugin.nodeSelector.pool=gpu"), "device-plugin")["spec"]
    assert pod["nodeSelector"] == {"gpulease.io/enabled": "true", "pool": "gpu"}


def test_no_role_has_a_wildcard_and_users_write_only_leases():
    roles = {name: each for (kind, name), each in render().items() if kind in ("Role", "ClusterRole")}
    assert "*" not in json.dumps(roles)
    for_users = [rule for name in ("gpulease-view", "gpulease-edit") for rule in roles[name]["rules"]]
    writing = [rule for rule in for_users if set(rule["verbs"]) - {"get", "list", "watch"}]
    assert [rule["resources"] for rule in writing] == [["gpuleases"]]


def test_only_the_crds_outlive_an_uninstall():
    def kept(objects):
        return [
            kind
            for (kind, _), each in objects.items()
            if "helm.sh/resource-policy" in each["metadata"].get("annotations", {})
        ]

    assert kept(render()) == ["CustomResourceDefinition"] * 5
    assert kept(render("--set=crds.keep=false")) == []


def test_monitoring_is_optional_and_carries_its_files_unchanged():
    objects = render(*MONITORING, "--set=monitoring.rules.labels.release=prometheus")
    rules, dashboard = objects["PrometheusRule", "gpulease-alerts"], objects["ConfigMap", "gpulease-dashboard"]

    added = {kind for kind, _ in objects.keys() - render().keys()}
    assert added == {"Service", "ServiceMonitor", "PrometheusRule", "ConfigMap"}
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    assert dashboard["data"]["gpulease.json"] == (CHART / "files/dashboard.json").read_text()
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_a_change_of_price_replaces_no_pod():
    def workloads(*options):
        return {key: body for key, body in render(*options).items() if key[0] in ("Deployment", "DaemonSet")}

    assert workloads("--set=prices.perCardHour.A100=2,prices.currency=EUR") == workloads()
    assert workloads("--set=parking.turn=3m") != workloads()
