"""The Helm chart, rendered for a cluster whose services are local processes instead of pods."""

import copy
import subprocess
from collections.abc import Iterator
from pathlib import Path

import yaml

from gpulease.model.names import Json
from gpulease_sandbox.bundled import bundled
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.plan import Plan

NAMESPACE = "gpulease-system"
# The plugin's ServiceAccount may write only the ledger of its pod's node, and one process here serves them all.
AGENT_USER = "gpulease-sandbox:agents"

_PLUGIN_ACCOUNT = "gpulease-device-plugin"
_BINDINGS = ("ClusterRoleBinding", "RoleBinding")
_KINDS_THAT_NEED_NO_PODS = {
    *_BINDINGS,
    "ClusterRole",
    "ConfigMap",
    "CustomResourceDefinition",
    "FlowSchema",
    "MutatingWebhookConfiguration",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "Role",
    "Secret",
    "ServiceAccount",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
}


class Chart:
    """What `helm template` gives for a plan's values."""

    def __init__(self, helm: Path, plan: Plan) -> None:
        argv = [str(helm), "template", "gpulease", str(bundled("charts/gpulease")), "--include-crds", "--no-hooks"]
        argv += [f"--namespace={NAMESPACE}", f"--kube-version={plan.kubernetes}.0"]
        argv += [f"--set={value}" for value in plan.values]
        result = subprocess.run(argv, capture_output=True, text=True)
        if result.returncode:
            raise SandboxError(f"the chart refuses these values: {result.stderr.strip().removeprefix('Error: ')}")
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        self._objects: list[Json] = [manifest for manifest in yaml.load_all(result.stdout, loader) if manifest]

    @property
    def settings(self) -> dict[str, str]:
        """The files that the services read, by name."""
        return self._files("gpulease")

    def scheduler_config(self, kubeconfig: str, extender_url: str) -> Json:
        config: Json = yaml.safe_load(self._files("gpulease-scheduler")["config.yaml"])
        config["clientConnection"]["kubeconfig"] = kubeconfig
        config["leaderElection"] = {"leaderElect": False}
        config["extenders"][0]["urlPrefix"] = extender_url
        return config

    def plain_scheduler_config(self, kubeconfig: str) -> Json:
        """Kubernetes' defaults, but for the API rate limits, which are those of gpulease's scheduler."""
        ours = self.scheduler_config(kubeconfig, "")
        return {key: ours[key] for key in ("apiVersion", "kind", "clientConnection", "leaderElection")}

    def objects(self, webhook_url: str) -> Iterator[Json]:
        yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
        for manifest in copy.deepcopy(self._objects):
            if manifest["kind"] not in _KINDS_THAT_NEED_NO_PODS:
                continue
            for hook in manifest.get("webhooks", ()):
                hook["clientConfig"] = {"url": webhook_url + hook["clientConfig"]["service"]["path"]}
            if manifest["kind"] in _BINDINGS and any(
                subject["name"] == _PLUGIN_ACCOUNT for subject in manifest["subjects"]
            ):
                manifest["subjects"].append(
                    {"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": AGENT_USER}
                )
            yield manifest

    def _files(self, config_map: str) -> dict[str, str]:
        for manifest in self._objects:
            if manifest["kind"] == "ConfigMap" and manifest["metadata"]["name"] == config_map:
                return dict(manifest["data"])
        raise SandboxError(f"with these values the chart has no ConfigMap {config_map}, which the sandbox needs")
