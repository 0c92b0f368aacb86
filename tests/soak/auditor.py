"""Judges a soak from the objects' JSON. Like `audit`, it imports nothing from gpulease.

All kinds share etcd's one sequence of resourceVersions, so that serves as the clock: what each holder held, and from
which version to which, is compared exactly across pods, leases and ledgers. Where a watch had a gap, a holding counts
only for as long as it is certain.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from tests.support import audit


@dataclass
class Holding:
    """A bound pod that has not finished, or an Active reservation, while it has one size."""

    name: str
    namespace: str
    node: str
    grant_id: str
    mib_by_card: dict
    is_pod: bool
    charged: bool
    start: int
    end: float = math.inf
    parks: bool = False


class Auditor:
    def __init__(self):
        self.holdings = []
        self._open = {}  # by the holder's UID
        self._cards = {}
        self._ledgers = defaultdict(list)  # by node: (version, booked MiB by grant id)
        self._faults = []

    @property
    def ledger_versions(self):
        return sum(map(len, self._ledgers.values()))

    def ledger_changed(self, old, new):
        if new and new != old:  # a list after a gap repeats the ledgers that have not changed
            self._faults += audit.overbookings(new, old)
            self._cards |= {card["uuid"]: card["memoryMiB"] for card in new.get("status", {}).get("gpus", ())}
            booked = {grant["id"]: audit.size_of(grant) for grant in audit.grants_in(new)}
            self._ledgers[new["metadata"]["name"]].append((_version(new), booked))

    def pod_changed(self, old, new, version):
        self._track((new or old)["metadata"]["uid"], new and _pod_holding(new), version)

    def lease_changed(self, old, new, version):
        self._track((new or old)["metadata"]["uid"], new and _reservation_holding(new), version)

    def faults(self, limits, lost_nodes):
        """`limits` is (MiB, leases) by namespace. What a lost node holds is no longer charged, so it is left out."""
        awake = [spell for each in self.holdings for spell in self._awake(each)]
        pods = [each for each in awake if each.is_pod]
        charged = [each for each in awake if each.charged and each.node not in lost_nodes]
        memory_limits, lease_limits = ({name: limit[n] for name, limit in limits.items()} for n in (0, 1))
        return [
            *self._faults,
            *self._without_grants(),
            *_excesses(pods, lambda each: each.mib_by_card, self._cards, "MiB of pods on card"),
            *_excesses(charged, lambda each: {each.namespace: sum(each.mib_by_card.values())}, memory_limits, "MiB in"),
            *_excesses(charged, lambda each: {each.namespace: 1}, lease_limits, "leases in"),
        ]

    def _track(self, uid, holding, version):
        known = self._open.get(uid)
        if known and not (holding and (holding.grant_id, holding.mib_by_card) == (known.grant_id, known.mib_by_card)):
            self._open.pop(uid).end = version
        if holding and uid not in self._open:
            self._open[uid] = holding
            self.holdings.append(holding)

    def _ledgers_during(self, holding):
        versions = self._ledgers[holding.node]
        first, last = (bisect_left(versions, edge, key=lambda seen: seen[0]) for edge in (holding.start, holding.end))
        return versions[first:last]

    def _awake(self, holding):
        """A pod that may park counts at each version of its ledger in which it is not parked."""
        if not holding.parks:
            return [holding]
        seen = (version for version, booked in self._ledgers_during(holding) if booked.get(holding.grant_id))
        return [replace(holding, start=version, end=version + 1) for version in seen]

    def _without_grants(self):
        for each in self.holdings:
            if lacking := [version for version, ids in self._ledgers_during(each) if each.grant_id not in ids]:
                yield f"{each.namespace}/{each.name} held {each.node} without its grant at version {lacking[0]}"


def _excesses(holdings, amounts, limits, what):
    steps = [(each.start, 1, each) for each in holdings] + [(each.end, -1, each) for each in holdings]
    used = Counter()
    for version, sign, holding in sorted(steps, key=lambda step: step[:2]):
        for key, amount in amounts(holding).items():
            used[key] += sign * amount
            if sign > 0 and used[key] > (limit := limits.get(key, math.inf)):
                yield f"{holding.name} made it {used[key]} {what} {key} at version {version}; the limit is {limit}"


def _pod_holding(pod):
    metadata = pod["metadata"]
    if not audit.is_live(pod):
        return None
    notes = {key.removeprefix("grant.gpulease.io/"): value for key, value in metadata["annotations"].items()}
    cards, sizes = (filter(None, notes.get(key, "").split(",")) for key in ("devices", "memory-mib"))
    shares = dict(zip(cards, map(int, sizes), strict=True))
    charged = "gpulease.io/lease" not in notes
    place = metadata["name"], metadata["namespace"], pod["spec"]["nodeName"]
    return Holding(*place, notes.get("id", ""), shares, True, charged, _version(pod), parks="gpulease.io/park" in notes)


def _reservation_holding(lease):
    metadata, status = lease["metadata"], lease.get("status", {})
    if lease["spec"].keys() & {"podRef", "gang"} or status.get("phase") != "Active":
        return None
    shares = {share["uuid"]: share["memoryMiB"] for share in status["devices"]}
    place = metadata["name"], metadata["namespace"], status["node"]
    return Holding(*place, status["grantId"], shares, False, True, _version(lease))


def _version(body):
    return int(body["metadata"]["resourceVersion"])
