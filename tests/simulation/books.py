"""Stored objects, read for the checks. Nothing here or in the checks comes from gpulease.rules, which they judge."""

import re
from collections import Counter
from datetime import datetime

from gpulease.kube.api import LEASES, LEDGERS, PODS

NAMESPACES = ("red", "blue", "green")
NOTE = "grant.gpulease.io/"


def status(body):
    return (body or {}).get("status") or {}


def name(body):
    return "/".join(filter(None, (body["metadata"].get("namespace"), body["metadata"]["name"])))


def uid(body):
    return body["metadata"]["uid"]


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def finished(pod):
    return status(pod).get("phase") in ("Succeeded", "Failed")


def deleted(pod):
    return pod is None or "deletionTimestamp" in pod["metadata"]


def is_ready(node):
    return any(condition["status"] == "True" for condition in status(node).get("conditions", ()))


def is_cordoned(node):
    return bool(((node or {}).get("spec") or {}).get("unschedulable"))


def note(pod, key):
    return pod["metadata"].get("annotations", {}).get(NOTE + key, "")


def noted_devices(pod):
    return dict(zip(note(pod, "devices").split(","), map(int, note(pod, "memory-mib").split(",")), strict=True))


def parts(state):
    """A status and the entries of its lists that have an id of their own, by that id."""
    entries = (
        entry for key in ("gpus", "grants", "nominations") if isinstance(state.get(key), list) for entry in state[key]
    )
    return {"status": state} | {entry.get("id") or entry["uuid"]: entry for entry in entries}


def cards(ledger):
    return {card["uuid"]: card for card in status(ledger).get("gpus", ())}


def grants(ledger):
    return {grant["id"]: grant for grant in status(ledger).get("grants", ())}


def all_grants(server):
    return {key: grant for ledger in server.all(LEDGERS) for key, grant in grants(ledger).items()}


def devices(grant):
    """A gang's nomination can have several shares of one card."""
    sums = {}
    for device in grant["devices"]:
        sums[device["uuid"]] = sums.get(device["uuid"], 0) + device["memoryMiB"]
    return sums


def size(grant):
    return sum(devices(grant).values())


def taken(ledger, inside=None, field="memoryMiB"):
    """By card: what the grants inside one reservation take, or those inside none."""
    sums = Counter()
    for grant in grants(ledger).values():
        if grant.get("reservation") == inside:
            sums.update({device["uuid"]: device.get(field, 0) for device in grant["devices"]})
    return sums


def unaccounted(ledger):
    return {uuid: card["unaccountedMiB"] for uuid, card in cards(ledger).items()}


def park_state(grant):
    return grant.get("parking", {}).get("state", "Awake")


def is_open(ledger, uuid, stopped_by=("cordon", "drain")):
    scopes = [ledger["spec"].get(key) or {} for key in stopped_by]
    stopped = any(scope.get("node") or uuid in scope.get("gpus", ()) for scope in scopes)
    return cards(ledger)[uuid]["health"] == "Healthy" and not stopped and not status(ledger).get("closed")


def holder_of(server, grant):
    holder = grant["holder"]
    body = server.find(PODS if holder["kind"] == "Pod" else LEASES, holder["name"], holder["namespace"])
    if not body or uid(body) != holder["uid"]:
        return None
    return next((each for each in as_reservations(body) if held_id(each) == grant["id"]), body)


def places(lease):
    return status(lease).get("gang", {}).get("places", [])


def as_reservations(lease):
    """A gang's lease as one reservation for each of its grants, so that the same checks serve."""
    rest = {key: value for key, value in status(lease).items() if key != "gang"}
    return [
        {**lease, "status": {**rest, "grantId": place["id"], "node": place["node"], "devices": place["devices"]}}
        for place in places(lease)
        if "devices" in place
    ]


def in_gang(pod):
    return bool(note(pod, "gang")) and note(pod, "place") != "none"


def needs_gpu(pod):
    return any(f"gpulease.io/{key}" in pod["metadata"]["annotations"] for key in ("memory", "gpus", "lease"))


def held_id(holder):
    """The id of the grant that a live pod or reservation is committed under."""
    if holder is None or finished(holder) or "gang" in status(holder):
        return None
    if holder["kind"] == "Pod":
        return (note(holder, "id") or None) if holder["spec"].get("nodeName") else None
    holding = "podRef" not in holder["spec"] and status(holder).get("phase") in ("Active", "Revoking")
    return status(holder)["grantId"] if holding else None


def told_devices(holder):
    return noted_devices(holder) if holder["kind"] == "Pod" else devices(status(holder))


def amendment_id(holder):
    return note(holder, "amendment") if holder["kind"] == "Pod" else status(holder).get("amendmentId")


def allowed(grant):
    """By card: what its holder may use."""
    sizes = grant["amendment"]["sizesMiB"] if "amendment" in grant else devices(grant).values()
    return dict(zip(devices(grant), sizes, strict=True))


def node_of(holder):
    return holder["spec"].get("nodeName") or status(holder).get("node")


def mib(quantity):
    return int(quantity.removesuffix("Mi"))


def duration(text):
    return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([ms])", text))


def deadline(lease):
    """Of a lease with a ttl, counting its last renewal."""
    renewed = lease["spec"].get("renewTime")
    if renewed and seconds(renewed) >= seconds(status(lease)["grantedAt"]):
        return seconds(renewed) + duration(lease["spec"]["ttl"])
    return seconds(status(lease)["expiresAt"])


def has_yielded(grant):
    """A pod that has offered to be parked yields only if it can be."""
    parking = grant.get("parking", {})
    return "idleSince" in grant and (park_state(grant) != "Awake" or not {"obstacle", "failure"} & parking.keys())
