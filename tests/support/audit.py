"""Judges the books from their JSON alone. It imports nothing from gpulease, so it cannot share a mistake with it."""

from collections import Counter

GRANT_ID = "grant.gpulease.io/id"


def grants_in(ledger):
    return (ledger or {}).get("status", {}).get("grants", [])


def charges_in(quota):
    return (quota or {}).get("status", {}).get("charges", {})


def size_of(grant):
    return sum(share["memoryMiB"] for share in grant["devices"])


def overbookings(ledger, before=None):
    """With the version `before`, only where this one added or grew a grant: a card may shrink under older ones."""
    name, grants = ledger["metadata"]["name"], grants_in(ledger)
    # A room is a card, or a reservation's part of a card.
    rooms = {("", card["uuid"]): card["memoryMiB"] for card in ledger.get("status", {}).get("gpus", [])}
    rooms |= {(grant["id"], share["uuid"]): share["memoryMiB"] for grant in grants for share in grant["devices"]}
    known = {grant["id"]: size_of(grant) for grant in grants_in(before)}
    memory, compute, judged = Counter(), Counter(), set()
    for grant in grants:
        for share in grant["devices"]:
            room = grant.get("reservation", ""), share["uuid"]
            memory[room] += share["memoryMiB"]
            compute[room] += share.get("compute", 0)
            if size_of(grant) > known.get(grant["id"], -1) or (room[0] and room not in rooms):
                judged.add(room)
    faults = [f"{name} lists grant {id} twice" for id, count in Counter(g["id"] for g in grants).items() if count > 1]
    for room in sorted(judged):
        place = f"{name}: {room[1]}" + (f" in reservation {room[0]}" if room[0] else "")
        if memory[room] > rooms.get(room, 0):
            faults.append(f"{place} has {rooms.get(room, 0)} MiB, and {memory[room]} MiB are booked")
        if compute[room] > 100:
            faults.append(f"{place} has {compute[room]}% of its compute booked")
    return faults


def is_live(pod):
    return bool(pod["spec"].get("nodeName")) and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")


def claims(pods, leases):
    """The grants that their holders count on, as {id: (node, the holder's UID)}."""
    claimed = {}
    for pod in pods:
        if is_live(pod) and (id := pod["metadata"].get("annotations", {}).get(GRANT_ID)):
            claimed[id] = pod["spec"]["nodeName"], pod["metadata"]["uid"]
    for lease in leases:
        status = lease.get("status", {})
        if "gang" in lease["spec"]:
            places = (place for place in status.get("gang", {}).get("places", ()) if "devices" in place)
            claimed |= {place["id"]: (place["node"], lease["metadata"]["uid"]) for place in places}
        elif "podRef" not in lease["spec"] and status.get("phase") in ("Active", "Revoking"):
            claimed[status.get("grantId")] = status.get("node"), lease["metadata"]["uid"]
    return claimed


def leaks(ledgers, quotas, pods, leases):
    """How the books differ from the live holders. They may for a while, so only a difference that stays is a fault."""
    claimed = claims(pods, leases)
    grants = {grant["id"]: (ledger["metadata"]["name"], grant) for ledger in ledgers for grant in grants_in(ledger)}
    faults = [
        f"{node} holds grant {id} for {_named(grant['holder'])}, which does not claim it"
        for id, (node, grant) in grants.items()
        if claimed.get(id) != (node, grant["holder"]["uid"])
    ]
    faults += [f"{node} lacks grant {id} of holder {uid}" for id, (node, uid) in claimed.items() if id not in grants]
    waiting = {pod["metadata"]["uid"] for pod in pods if not pod["spec"].get("nodeName")}
    waiting |= {each["metadata"]["uid"] for each in leases if each.get("status", {}).get("phase") in (None, "Pending")}
    waiting |= {
        f"{grant['holder']['uid']}/growth" for _, grant in grants.values() if "wakeAt" in grant.get("parking", ())
    }
    faults += [
        f"{ledger['metadata']['name']} keeps a nomination for {_named(nomination['holder'])}, which does not wait"
        for ledger in ledgers
        for nomination in ledger.get("status", {}).get("nominations", [])
        if nomination["holder"]["uid"] not in waiting
    ]
    for quota in quotas:
        faults += _wrong_charges(quota, [grant for _, grant in grants.values()])
    return faults


def _wrong_charges(quota, grants):
    name, charges = _named(quota["metadata"]), charges_in(quota)
    due = {
        grant["id"]: size_of(grant)
        for grant in grants
        if grant["holder"]["namespace"] == quota["metadata"]["namespace"]
        and not (grant.get("reservation") or grant.get("stranded"))
    }
    faults = [
        f"quota {name} charges {charges.get(id, 0)} MiB for grant {id}, and {due.get(id, 0)} MiB are due"
        for id in sorted(charges.keys() | due.keys())
        if charges.get(id) != due.get(id)
    ]
    if quota.get("status", {}).get("usedMiB", 0) != sum(charges.values()):
        faults.append(f"quota {name} has a usedMiB that is not the sum of its charges")
    return faults


def _named(metadata):
    return f"{metadata['namespace']}/{metadata['name']}"
