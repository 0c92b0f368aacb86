"""Calls an extender's verbs as kube-scheduler does."""

import ssl

import httpx

# Unused, as the sandbox's extenders speak plain HTTP. Without it httpx loads the system's certificates on each call.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class ExtenderClient:
    def __init__(self, url):
        self.url = url

    def filter(self, pod, *nodes):
        return self._verb("filter", {"Pod": pod.get(), "Nodes": None, "NodeNames": [node.name for node in nodes]})

    def prioritize(self, pod, *nodes):
        """The scores by node name."""
        arguments = {"Pod": pod.get(), "Nodes": None, "NodeNames": [node.name for node in nodes]}
        return {each["Host"]: each["Score"] for each in self._verb("prioritize", arguments)}

    def bind(self, pod, node):
        """The error, which is empty on success. Raises httpx.TransportError if the extender dies meanwhile."""
        arguments = {"PodName": pod.name, "PodNamespace": pod.namespace, "PodUID": pod.uid, "Node": node.name}
        return self._verb("bind", arguments).get("Error") or ""

    def preempt(self, pod, victims_by_node):
        """The names of the nodes that it does not veto."""
        victims = {
            node.name: {"Pods": [{"UID": victim.uid} for victim in pods], "NumPDBViolations": 0}
            for node, pods in victims_by_node.items()
        }
        arguments = {"Pod": pod.get(), "NodeNameToVictims": None, "NodeNameToMetaVictims": victims}
        return set(self._verb("preempt", arguments).get("NodeNameToMetaVictims") or ())

    def post(self, verb, **request):
        """Any request, with httpx's arguments. Returns the response."""
        return httpx.post(f"{self.url}/{verb}", timeout=60, trust_env=False, verify=_TLS, **request)

    def _verb(self, verb, arguments):
        response = self.post(verb, json=arguments)
        assert response.status_code == 200, response.text
        return response.json()
