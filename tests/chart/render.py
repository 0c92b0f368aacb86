"""Rendering the chart with the real helm."""

import json
import subprocess

import yaml

from gpulease_sandbox.bundled import bundled
from gpulease_sandbox.programs import fetch_helm

CHART = bundled("charts/gpulease")
MONITORING = [f"--set=monitoring.{part}.enabled=true" for part in ("serviceMonitor", "rules", "dashboard")]


class Refused(Exception):
    pass


def render_text(*options, chart=CHART):
    command = [fetch_helm(), "template", "gpulease", chart, "--namespace=gpulease-system", "--kube-version=1.34.3"]
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stderr)
    return result.stdout


def parse(text):
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


def render(*options, chart=CHART):
    """The objects by kind and name."""
    return {(each["kind"], each["metadata"]["name"]): each for each in parse(render_text(*options, chart=chart))}


def settings_of(objects, file="settings.json"):
    return json.loads(objects["ConfigMap", "gpulease"]["data"][file])


def scheduler_config_of(objects):
    return yaml.safe_load(objects["ConfigMap", "gpulease-scheduler"]["data"]["config.yaml"])


def pod_of(objects, component):
    kind = "DaemonSet" if component == "device-plugin" else "Deployment"
    return objects[kind, f"gpulease-{component}"]["spec"]["template"]
