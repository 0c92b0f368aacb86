"""kube-scheduler's requests, checked. Their keys are the names of Go fields."""

from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.shares import POD, Holder


class Malformed(ValueError):
    """A request that kube-scheduler would not send. It is answered with 400."""


def pod_in(args: Json) -> Pod:
    try:
        pod = Pod.from_json(args["Pod"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Malformed(f"Pod must be a pod with a namespace, a name, a UID and a spec ({error!r})") from None
    if not (isinstance(pod.name, str) and isinstance(pod.uid, str)):
        raise Malformed("the name and the UID of Pod must be strings")
    return pod


def offered_in(args: Json) -> list[str]:
    try:
        names = args.get("NodeNames")
        if names is None:
            names = [node["metadata"]["name"] for node in args["Nodes"]["items"] or ()]
    except (KeyError, TypeError):
        raise Malformed("send NodeNames, a list of names, or Nodes, a NodeList") from None
    if not isinstance(names, list) or not set(map(type, names)) <= {str}:
        raise Malformed("NodeNames must be a list of names")
    return names


def passing(args: Json, nodes: list[str]) -> Json:
    """The nodes that pass a filter, in the form in which they were offered."""
    if args.get("NodeNames") is not None:
        return {"NodeNames": nodes}
    chosen = set(nodes)
    return {"Nodes": {"items": [node for node in args["Nodes"]["items"] or () if node["metadata"]["name"] in chosen]}}


def binding_in(args: Json) -> tuple[Holder, str]:
    for key in ("PodNamespace", "PodName", "PodUID", "Node"):
        if not (isinstance(args.get(key), str) and args[key]):
            raise Malformed(f"{key} must be a name")
    return Holder(POD, args["PodNamespace"], args["PodName"], args["PodUID"]), args["Node"]


def victims_in(args: Json) -> dict[str, Json]:
    """Returns kube-scheduler's proposed victims by node, in the form of the reply."""
    try:
        if (proposed := args.get("NodeNameToMetaVictims")) is not None:
            uids = {node: [pod["UID"] for pod in victims["Pods"] or ()] for node, victims in proposed.items()}
        else:
            proposed = args["NodeNameToVictims"]
            uids = {
                node: [pod["metadata"]["uid"] for pod in victims["Pods"] or ()] for node, victims in proposed.items()
            }
        return {
            node: {
                "Pods": [{"UID": str(uid)} for uid in uids[node]],
                "NumPDBViolations": int(victims.get("NumPDBViolations") or 0),
            }
            for node, victims in proposed.items()
        }
    except (KeyError, TypeError, AttributeError, ValueError):
        raise Malformed("send NodeNameToMetaVictims or NodeNameToVictims, with Pods for each node") from None
