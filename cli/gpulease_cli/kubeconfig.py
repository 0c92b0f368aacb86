"""Which context and namespace kubectl would use.

With several files in $KUBECONFIG, kubectl takes the first current-context and the Python client the last. So the
context is chosen here, or a drain could go to another cluster than `kubectl get` shows.
"""

import os
from pathlib import Path
from typing import NamedTuple

import yaml

from gpulease.kube.errors import NoCredentials
from gpulease.model.quantities import quoted
from gpulease_cli.invocation import Invocation
from gpulease_cli.words import listed

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Contexts(NamedTuple):
    """The contexts of all kubeconfig files, merged as kubectl merges them."""

    namespaces: dict[str, str]  # by context
    current: str


def read_contexts(invocation: Invocation) -> Contexts:
    files = str(invocation.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    namespaces: dict[str, str] = {}
    current = ""
    for path in filter(Path.is_file, (Path(file).expanduser() for file in files)):
        try:
            written = yaml.safe_load(path.read_bytes()) or {}
            current = current or written.get("current-context") or ""
            for context in written.get("contexts") or ():
                namespaces.setdefault(context["name"], context["context"].get("namespace") or "default")
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise NoCredentials(f"cannot read {path} as a kubeconfig; check it with `kubectl config view`") from error
    return Contexts(namespaces, current)


def context_and_namespace(invocation: Invocation) -> tuple[str | None, str]:
    """No context means a pod's own service account."""
    known = read_contexts(invocation)
    context = invocation.context or known.current
    if not context:
        return None, _POD_NAMESPACE.read_text().strip() if _POD_NAMESPACE.exists() else "default"
    if context not in known.namespaces:
        names = listed(sorted(known.namespaces), 8) or "none"
        raise NoCredentials(f"the kubeconfig has no context {quoted(context)}; it has {names}")
    return context, known.namespaces[context]
