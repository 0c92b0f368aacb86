"""What must hold after every write to the API server, and whenever a container starts."""

import math
from collections import Counter, defaultdict

from gpulease.kube.api import LEASES, LEDGERS, NODES, PODS, QUOTAS, TEAMS
from gpulease_device_plugin.machine import Mode
from tests.simulation import books, serving, teams
from tests.simulation.books import status
from tests.simulation.loop import clock
from tests.simulation.network import LONGEST_DELAY
from tests.simulation.users import FIRST_QUOTA


class Invariants:
    def __init__(self, world):
        self._world, self._server, self._fail = world, world.server, world.fail
        # Grant ids. Deleting a ledger takes the books away, and what was in them is owed only adoption or eviction.
        self._erased = set()
        self._uncharged = set()  # erased, or stranded on a lost node
        self._granted_version = {}
        self._granted_by = {}  # who, and when
        self._outer = {}  # the reservation that a grant is inside
        self._causes = {}  # by grant id: the reasons for which it may be revoked
        self._committed = set()
        self._moved = set()  # a replacement is charged net of these
        self._parts, self._victims = Counter(), defaultdict(list)  # by nomination id
        self._cordoned = set()  # with kubectl, at some time
        self._revoked = set()
        self._at_fault = set()  # revoked for a reason that counts as the pod's failure
        self._lease_deleted = set()  # pod UIDs; such a pod may have to be ended without a record
        self._ever_borrowed = set()
        self._with_guarantee = set()  # the teams that have had one
        self._set_aside_at = -math.inf
        self._silent = set()  # nodes that could not, at some time, tell whether a deleted pod still runs
        world.server.listeners.append(self._check)
        world.on_start.append(self._check_start)
        world.on_growth.append(self._check_use)
        world.on_bind_error.append(self._check_rollback)

    def _check(self, change):
        old, new = change.old, change.new
        if change.resource in (LEDGERS, LEASES, QUOTAS) and old and new:
            self._check_compatibility(old, new)
        if change.resource in (LEDGERS, TEAMS) and self._server.all(TEAMS):
            promised = (t for t in self._server.all(TEAMS) if any(each["guaranteed"] for each in t["spec"]["gpus"]))
            self._with_guarantee.update(map(books.name, promised))
            self._ever_borrowed |= teams.borrowed_ids(self._server)
        if change.resource == NODES and books.is_cordoned(new):
            self._note_causes_in(
                self._server.find(LEDGERS, books.name(new)) or {"spec": {}, "metadata": new["metadata"]}
            )
        if change.resource == LEDGERS:
            self._check_ledger(old, new, change.version)
        elif change.resource == NODES and not books.is_ready(new):
            self._silent.add(books.name(old or new))
            self._note_cause(books.grants(self._server.find(LEDGERS, books.name(old or new))), "NodeLost")
        elif change.resource == LEASES and old and new and "gang" in new["spec"]:
            self._check_gang(old, new)
        elif change.resource == LEASES and old and new:
            self._check_lease(old, new)
        elif change.resource == LEASES and old and "podRef" in old["spec"]:
            self._lease_deleted.add(old["spec"]["podRef"]["uid"])
        elif change.resource == PODS and old and not books.deleted(old) and books.deleted(new):
            self._check_eviction(old, new)
        if change.resource in (PODS, LEASES) and books.held_id(new) not in (None, books.held_id(old)):
            self._check_commit(new)

        elif (
            change.resource in (PODS, LEASES)
            and books.held_id(new)
            and books.amendment_id(new) != books.amendment_id(old)
        ):
            self._check_amendment(new)

    def _check_gang(self, old, new):
        """A cause against one place is a cause against all."""
        before = {books.held_id(each): each for each in books.as_reservations(old)}
        shared = set().union(*(self._causes.get(key, ()) for key in before))
        if status(new).get("phase") == "Revoking":
            shared |= {"NodeLost"} if self._silent else set()  # a member without a GPU is in no ledger
            self._note_cause(before, *shared)
        for each in books.as_reservations(new):
            if books.held_id(each) in before:
                self._check_lease(before[books.held_id(each)], each)
            else:
                self._check_commit(each)

    def _check_compatibility(self, old, new):
        if any("later" in status(each).get("requires", ()) for each in (old, new)):
            self._set_aside_at = clock()
        if self._world.network.caller == "world":
            return
        if "later" in status(old).get("requires", ()):
            self._fail("wrote what it cannot read", books.name(new))
        after = books.parts(status(new))
        for key, part in books.parts(status(old)).items():
            if "later" in part and key in after and "later" not in after[key]:
                self._fail("unknown field lost", f"{key} of {books.name(new)}")

    def _check_ledger(self, old, new, version):
        before, after = books.grants(old), books.grants(new)
        by_operator = self._world.network.caller.startswith("operator")
        if new is None:
            self._world.seen["ledgers deleted"] += 1
            if by_operator and not any(each.new is None for each in self._server.history[NODES]):
                self._fail("ledger deleted", f"the node {books.name(old)} was never gone")
            self._erased |= before.keys()
            self._uncharged |= before.keys()
            self._note_cause(before, "GrantLost", "NodeLost")
            return
        self._check_sums(new)
        begun = [move["grantId"] for move in status(new).get("moves", ()) if "begunAt" in move]
        self._moved.update(begun)
        self._note_cause(begun, "Moved")
        for key, grant in after.items():
            if key not in before:
                self._check_added(grant, new, version)
                self._check_nominated_room(grant, old, new)
            elif (
                grant["holder"] != before[key]["holder"]
                or books.devices(grant).keys() != books.devices(before[key]).keys()
            ):
                self._fail("grant changed", key)
            elif books.devices(grant) != books.devices(before[key]) or grant.get("amendment") != before[key].get(
                "amendment"
            ):
                self._check_resized(before[key], grant, new, version)
            if key in before and books.park_state(grant) != books.park_state(before[key]):
                self._check_parking(grant)
            if grant.get("stranded"):
                self._uncharged.add(key)
            if grant.get("closing"):
                self._revoked.add(key)
        for key, grant in before.items():
            if key not in after:
                self._check_removed(grant, books.name(new))
        for nomination in status(new).get("nominations", ()):
            if nomination["id"] not in {each["id"] for each in status(old).get("nominations", ())}:
                self._check_nomination(nomination, new)
        self._note_causes_in(new)

    def _check_sums(self, ledger):
        sizes, grants = self._world.hosts[books.name(ledger)].sizes, books.grants(ledger)
        if len(grants) != len(status(ledger).get("grants", ())):
            self._fail("grant doubled", books.name(ledger))
        for uuid, mib in books.taken(ledger).items():
            if mib > sizes[uuid] or books.taken(ledger, field="compute")[uuid] > 100:
                self._fail("overbooked", f"{uuid} has {sizes[uuid]} MiB and grants {mib}, or over 100% compute")
        for outer in filter(None, (grant.get("reservation") for grant in grants.values())):
            room = books.devices(grants[outer]) if outer in grants else {}
            if any(mib > room.get(uuid, 0) for uuid, mib in books.taken(ledger, outer).items()):
                self._fail("overbooked", f"the grants inside {outer} exceed {room}")

    def _check_added(self, grant, ledger, version):
        key = grant["id"]
        self._outer[key] = grant.get("reservation")
        if self._world.network.caller.startswith("agent"):
            self._world.seen["grants adopted"] += 1
            if key not in self._erased and grant.get("closing") != "GrantLost":  # one made to house lost pods
                self._fail("grant came back", f"{key} was adopted, and had never been erased")
            return
        if key in self._granted_version:
            self._fail("grant came back", f"the id {key} was used again")
        self._granted_version[key], self._granted_by[key] = version, (self._world.network.caller, clock())
        outer = books.grants(ledger).get(grant.get("reservation"))
        if outer and outer.get("closing"):
            self._fail("granted where closed", f"{key} is inside {outer['id']}, which is closing")
        for uuid in books.devices(grant):
            card = books.cards(ledger)[uuid]
            if not books.is_open(ledger, uuid):
                self._fail("granted where closed", f"{key} is on {uuid}")
            if not outer and books.taken(ledger)[uuid] + card["unaccountedMiB"] > card["memoryMiB"]:
                self._fail("overbooked", f"{key} takes memory of {uuid} that is in use outside any grant")

    def _check_resized(self, old, new, ledger, version):
        key, was, now = new["id"], books.devices(old), books.devices(new)
        if new.get("closing") == "GrantLost" and "amendment" not in old and key in self._erased:
            return  # an orphaned reservation grows with the pods that are adopted into it
        is_parked = books.park_state(new) == "Parked"
        if "amendment" not in old and "amendment" not in new and not (is_parked and books.park_state(old) == "Parking"):
            self._fail("grant changed", f"{key}, without an amendment")
        if "amendment" in new:
            self._granted_version.setdefault(new["amendment"]["id"], version)
        for uuid in (uuid for uuid in now if now[uuid] > was[uuid]):
            card = books.cards(ledger)[uuid]
            if not books.is_open(
                ledger, uuid, ("drain",) if is_parked or "heldSince" in new.get("elastic", ()) else ("cordon", "drain")
            ):
                self._fail("granted where closed", f"{key} grows on {uuid}")
            if "reservation" not in new and books.taken(ledger)[uuid] + card["unaccountedMiB"] > card["memoryMiB"]:
                self._fail("overbooked", f"{key} grows into memory of {uuid} that is in use outside any grant")
        if any(books.allowed(new)[uuid] > mib for uuid, mib in books.allowed(old).items()):
            self._world.seen["grants given their room back" if is_parked else "grants grown"] += 1
            if old.get("amendment", {}).get("id") not in self._committed:
                self._fail("grown without a commit", key)
        if "targetMiB" in old.get("amendment", ()) and "targetMiB" not in new.get("amendment", ()):
            rolled_back = list(books.allowed(new).values()) != old["amendment"]["targetMiB"]
            self._world.seen["resizes rolled back"] += rolled_back
            if (
                rolled_back
                and old["amendment"]["id"] in self._committed
                and books.held_id(books.holder_of(self._server, new)) == key
            ):
                self._fail("committed resize undone", key)
        elif any(now[uuid] < was[uuid] for uuid in now):
            self._world.seen["grants shrunk"] += not is_parked
        for sandbox in self._world.hosts[books.name(ledger)].sandboxes.values():
            for uuid in (uuid for uuid in now if sandbox.grant_id == key and now[uuid] < was[uuid]):
                limits = {} if sandbox.mode is Mode.PARKED else sandbox.limits or {}
                most = max(sandbox.held.get(uuid, 0), limits.get(uuid, 0))
                if now[uuid] < most and key not in self._erased:
                    self._fail("grant freed early", f"{key} books {now[uuid]} MiB, and its container may use {most}")

    def _check_parking(self, grant):
        key, parking = grant["id"], grant["parking"]
        outcome = "NotParked" if parking["state"] == "Awake" and "failure" in parking else parking["state"]
        self._world.seen[f"parking: {outcome}"] += 1
        if (parking["state"] == "Parking") != self._world.network.caller.startswith("operator"):
            self._fail("parked by the wrong hand", f"{self._world.network.caller} made {key} {parking['state']}")
        causes = ("ParkedByHand", *self._causes.get(key, ()), *["Yielded"] * ("idleSince" in grant))
        if parking["state"] == "Parking" and parking["reason"] not in causes:
            self._fail("parked without cause", f"{key} for {parking['reason']}")
        if parking["state"] == "Parked" and any(
            share.get("compute") or share["memoryMiB"] for share in grant["devices"]
        ):
            self._fail("parked and booked", key)

    def _check_amendment(self, holder):
        key, amendment_id = books.held_id(holder), books.amendment_id(holder)
        self._committed.add(amendment_id)
        grant = books.grants(self._server.find(LEDGERS, books.node_of(holder))).get(key)
        if key in self._erased or (grant is None and key in self._revoked):
            return
        amendment = (grant or {}).get("amendment", {})
        if (amendment.get("id"), amendment.get("targetMiB")) != (
            amendment_id,
            list(books.told_devices(holder).values()),
        ):
            self._fail(
                "resized without a booking", f"{books.name(holder)} names {amendment_id}, and its grant is {grant}"
            )
        elif (
            books.size(grant) > sum(amendment["bookedBeforeMiB"])
            and "reservation" not in grant
            and key not in self._uncharged
        ):
            self._check_quota(holder["metadata"]["namespace"], self._granted_version[amendment_id])

    def _check_nominated_room(self, grant, old, new):
        if "reservation" in grant or self._world.network.caller.startswith("agent"):
            return
        standing = [each for each in status(new).get("nominations", ()) if each in status(old).get("nominations", ())]
        served = {each["holder"]["uid"] for ledger in (old, new) for each in books.grants(ledger).values()}
        nominee = any(each["holder"] == grant["holder"] for each in status(old).get("nominations", ()))
        team = teams.team_of(self._server, grant["holder"]["namespace"])
        may_be_guaranteed = books.name(team) in self._with_guarantee
        # Later grants of the same write may have a higher priority, so they are left out.
        order = list(books.grants(new))
        claims = [books.grants(new)[key] for key in order[: order.index(grant["id"]) + 1]]
        claims = [each for each in claims if "reservation" not in each] + [
            each
            for each in standing
            if each["holder"]["uid"] not in served and each["priority"] >= grant.get("priority", 0) + nominee
            if "target" not in each and (each.get("guaranteed") or not may_be_guaranteed)
        ]
        for uuid in books.devices(grant):
            if sum(books.devices(each).get(uuid, 0) for each in claims) > books.cards(new)[uuid]["memoryMiB"]:
                self._fail("nominated room taken", f"by {grant['id']} on {uuid}")

    def _check_removed(self, grant, node):
        key, holder = grant["id"], books.holder_of(self._server, grant)
        if any(sandbox.grant_id == key for sandbox in self._world.hosts[node].sandboxes.values()):
            self._fail("grant freed early", f"{key} is gone while its container runs")
        if books.held_id(holder) == key and (holder["kind"] == "Pod" or key not in self._revoked):
            self._fail("grant freed early", f"{key} is gone while {books.name(holder)} holds it")

    def _check_nomination(self, nomination, ledger):
        self._world.seen[f"nominations for {nomination['reason'].lower()}"] += 1
        self._world.seen["nominations for waking"] += nomination["holder"]["uid"].endswith("/growth")
        for key in nomination["victims"]:
            if (victim := books.grants(ledger).get(key)) is None:
                continue
            holder = books.holder_of(self._server, victim)
            leaving = books.held_id(holder) != key or books.deleted(holder) or key in self._revoked
            lead = nomination["priority"] - victim.get("priority", 0)
            if key in nomination.get("moved", ()):
                if lead < 0 or (holder and "gpulease.io/movable" not in holder["metadata"]["annotations"]):
                    self._fail("unjust victim", f"{key} may not be moved for {nomination['id']}")
                continue
            foreign = teams.is_foreign(self._server, victim, nomination["holder"]["namespace"])
            # A cache can be far behind, so a grant counts as guaranteed only if it has never been anything else.
            if foreign and not (leaving or key in self._ever_borrowed or books.has_yielded(victim)):
                self._fail("guaranteed grant taken", f"{key} for {nomination['id']}")
            grower = next(
                (
                    g
                    for g in books.grants(ledger).values()
                    if f"{g['holder']['uid']}/growth" == nomination["holder"]["uid"]
                ),
                {},
            )
            if grower and books.park_state(grower) == "Awake" and not (leaving or serving.parks(victim)):
                self._fail("unjust victim", f"{key} would be evicted for the growth {nomination['id']}")
            reclaims = foreign and nomination.get("guaranteed")
            gives_way = books.has_yielded(victim) or serving.may_take_turn(self._world, nomination, victim, ledger)
            if not (leaving or reclaims or lead > 0 or (lead == 0 and gives_way)):
                self._fail("unjust victim", f"{key} for {nomination['id']}")
            if not leaving and not self._world.settings.preemption:
                self._fail("unjust victim", f"{key}, with preemption off")
            if "target" in nomination and foreign:
                self._fail("unjust victim", f"{key} is in none of the accounts of {nomination['id']}")
            if (
                not {"target", "parts"} & nomination.keys()
                and "gang" not in victim
                # A victim may be needed only for the room that it frees in an account of both.
                and not self._share_an_account(key, nomination["holder"]["namespace"])
                and not books.devices(victim).keys() & books.devices(nomination).keys()
            ):
                self._fail("unjust victim", f"{key} is on none of the cards of {nomination['id']}")
            self._victims[nomination["id"]].append((key, "Preempted", "Yielded", *["Reclaimed"] * bool(reclaims)))
        self._parts[nomination["id"]] += 1
        self._world.seen["nominations for gangs"] += "parts" in nomination
        if self._parts[nomination["id"]] >= nomination.get("parts", 1):
            for key, *reasons in self._victims[nomination["id"]]:
                self._note_cause([key], *reasons)

    def _share_an_account(self, grant_id, namespace):
        quotas = (quota for quota in self._server.all(QUOTAS) if quota["metadata"]["namespace"] == namespace)
        accounts = filter(None, [*quotas, teams.team_of(self._server, namespace)])
        return any(grant_id in books.status(account).get("charges", {}) for account in accounts)

    def _check_commit(self, holder):
        key, kind = books.held_id(holder), holder["kind"]
        self._committed.add(key)
        self._world.seen["pods bound" if kind == "Pod" else "reservations granted"] += 1
        grant = books.grants(self._server.find(LEDGERS, books.node_of(holder))).get(key)
        if grant is None:
            if key not in self._erased:
                self._fail("committed without a grant", f"{books.name(holder)} names {key!r}")
            return
        told = books.told_devices(holder)
        if grant["holder"]["uid"] != books.uid(holder) or told != books.devices(grant):
            self._fail("committed without a grant", f"{books.name(holder)} is told {told} of {grant}")
        if "reservation" in grant:
            self._world.seen["pods bound inside reservations"] += 1
            if grant["reservation"] not in self._committed:
                self._fail(
                    "bound into no reservation", f"no lease ever held {grant['reservation']}, which {key} is inside"
                )
        elif key not in self._uncharged:
            self._check_quota(holder["metadata"]["namespace"], self._granted_version[key])

    def _check_quota(self, namespace, since):
        """Against the highest limit since the grant was made, as lowering a quota stops only later attempts."""
        specs = []
        for change in reversed(self._server.history.get(QUOTAS, ())):
            if change.new and books.name(change.new) == f"{namespace}/{FIRST_QUOTA}":
                specs.append(change.new["spec"])
                if change.version < since:
                    break
        hosts = (host for name, host in self._world.hosts.items() if name not in self._silent)
        running = {sandbox.grant_id for host in hosts for sandbox in host.sandboxes.values()}
        held = [
            self._committed_size(grant)
            for key, grant in books.all_grants(self._server).items()
            if grant["holder"]["namespace"] == namespace and "reservation" not in grant and key not in self._uncharged
            if (books.held_id(books.holder_of(self._server, grant)) == key or key in running) and key not in self._moved
        ]
        self._check_limit(namespace, running)
        memory = max((books.mib(spec["memory"]) if "memory" in spec else math.inf for spec in specs), default=math.inf)
        leases = max((spec.get("leases", math.inf) for spec in specs), default=math.inf)
        if sum(held) > memory or len(held) > leases:
            self._fail("quota exceeded", f"{namespace} holds {held}, and may hold {memory} MiB in {leases} leases")

    def _check_limit(self, namespace, running):
        """Only where the team's terms have never changed, since a new limit binds only the attempts that see it."""
        team, held = teams.team_of(self._server, namespace), Counter()
        if team["metadata"].get("generation") != 1:
            return
        for grant, entry, cards in teams.held(self._server, team):
            key = grant["id"]
            live = books.held_id(books.holder_of(self._server, grant)) == key or key in running
            if live and cards and key not in self._uncharged and key not in self._moved:
                held[entry] += cards * self._committed_size(grant) / books.size(grant)
        for entry in team["spec"]["gpus"]:
            if held[str(entry)] > entry.get("limit", math.inf):
                self._fail("limit exceeded", f"{books.name(team)} holds {float(held[str(entry)])} cards under {entry}")

    def _committed_size(self, grant):
        amendment = grant.get("amendment", {})
        undone = "targetMiB" in amendment and amendment["id"] not in self._committed
        return sum(amendment["bookedBeforeMiB"]) if undone else books.size(grant)

    def _check_rollback(self, extender, pod, started):
        """The sweeps would hide a missing rollback, so look at once, where the network gave the extender no excuse."""
        if self._world.network.last_fault.get(extender, -math.inf) > started - 2 * LONGEST_DELAY:
            return
        if self._set_aside_at >= started:
            return
        self._world.seen["undisturbed binds that failed"] += 1
        for key, grant in books.all_grants(self._server).items():
            holder, (who, when) = books.holder_of(self._server, grant), self._granted_by[key]
            if (
                who == extender
                and when >= started
                and holder
                and books.uid(holder) == books.uid(pod)
                and books.held_id(holder) != key
            ):
                self._fail("not rolled back", f"the bind of {books.name(pod)} failed, and left {key}")

    def _check_start(self, host, sandbox):
        self._world.seen["containers started"] += 1
        key, who = sandbox.grant_id, books.name(sandbox.pod)
        if key not in books.grants(self._server.find(LEDGERS, host.name)) and key not in self._erased:
            self._fail("started without a grant", f"{who} names {key!r}")
        self._check_use(host, sandbox)

    def _check_use(self, host, sandbox):
        who = books.name(sandbox.pod)
        grant = books.grants(self._server.find(LEDGERS, host.name)).get(sandbox.grant_id)
        if grant and sandbox.held and not any(books.allowed(grant).values()):
            self._fail("woken without room", f"{who} allocates under {grant}")
        for uuid in sandbox.uses:
            if host.used()[uuid] > host.sizes[uuid]:
                self._fail(
                    "card out of memory", f"{who} allocates on {uuid}, whose containers use {host.used()[uuid]} MiB"
                )

    def _check_lease(self, old, new):
        was, now = status(old), status(new)
        if "gpulease.io/ended" in new["metadata"].get("annotations", ()) and now.get("phase") not in (None, "Ended"):
            self._fail("lease went back", f"{books.name(new)} is the copy of one that had ended")
        if was.get("phase") == "Ended" and now.get("phase") != "Ended":
            self._fail("lease went back", f"{books.name(new)} had ended")
        if (was.get("phase"), was.get("reason"), now.get("phase")) == ("Revoking", "Expired", "Active"):
            self._fail("lease went back", f"{books.name(new)} had expired")
        if "podRef" in new["spec"] and "grantId" in was and now.get("phase") == "Pending":
            self._fail("lease went back", f"{books.name(new)} is Pending, and its pod was bound")
        if now.get("reason") in ("Expired", "OverBudget"):
            self._at_fault.add(new["spec"].get("podRef", {}).get("uid"))
        if now.get("phase") != "Revoking" or was.get("phase") == "Revoking":
            return
        # A lease that is made again while its ledger is gone does not know its grant.
        pod = self._server.find(PODS, new["spec"].get("podRef", {}).get("name"), new["metadata"]["namespace"])
        key, reason = now.get("grantId") or (pod and books.note(pod, "id")), now["reason"]
        if not key:
            return
        self._revoked.add(key)
        self._world.seen[f"revoked: {reason}"] += 1
        by_its_own_ttl = reason == "Expired" and "expiresAt" in was and self._outer.get(key) not in self._revoked
        if by_its_own_ttl and clock() + self._world.skew < books.deadline(old) - 0.001:
            self._fail("expired early", f"{books.name(new)} had {books.deadline(old) - clock():.3f} s left")
        if reason == "Drained" and "podRef" not in new["spec"] and now["node"] in self._cordoned:
            return  # its ledger may have been missing at the time
        if reason in (
            "Preempted",
            "Yielded",
            "Reclaimed",
            "Moved",
            "Drained",
            "GPUFailed",
            "NodeLost",
            "GrantLost",
            "OverBudget",
        ):
            outer = self._outer.get(key)
            if reason not in self._causes.get(key, set()) | self._causes.get(outer, set()):
                self._fail("revoked without cause", f"{books.name(new)} for {reason}")

    def _check_eviction(self, pod, stopping):
        if self._world.network.caller == "world":
            return
        self._world.seen["pods evicted"] += 1
        if not books.needs_gpu(pod):
            lease = self._server.find(LEASES, books.note(pod, "gang"), pod["metadata"]["namespace"])
            seated = {(place.get("podUID"), place["id"]) for place in books.places(lease)}
            if status(lease).get("phase") == "Active" and (books.uid(pod), books.note(pod, "place")) in seated:
                self._fail("evicted without a record", f"the gang of {books.name(pod)} is Active")
            return
        if stopping and stopping["metadata"]["deletionGracePeriodSeconds"] > self._world.settings.max_termination_grace:
            self._fail("grace unbounded", books.name(pod))
        if books.uid(pod) in self._lease_deleted:
            return
        if books.note(pod, "id") not in self._revoked and books.note(pod, "reservation") not in self._revoked:
            self._fail("evicted without a record", f"no lease of {books.name(pod)} was Revoking")
        conditions = {condition["type"] for condition in status(pod).get("conditions", ())}
        if "gpulease.io/Interrupted" not in conditions and books.uid(pod) not in self._at_fault:
            self._fail("counted as a failure", f"{books.name(pod)} was stopped without the condition")

    def _note_causes_in(self, ledger):
        drain, node = ledger["spec"].get("drain") or {}, self._server.find(NODES, books.name(ledger))
        if status(ledger).get("closed"):
            self._silent.add(books.name(ledger))
        if books.is_cordoned(node):
            self._cordoned.add(books.name(ledger))
        for key, grant in books.grants(ledger).items():
            if books.name(ledger) in self._cordoned and grant["holder"]["kind"] != "Pod":
                self._note_cause([key], "Drained")
            if books.grants(ledger).get(grant.get("reservation"), {}).get("closing") == "GrantLost":
                self._note_cause([key], "GrantLost")
            if self._outer.get(key) not in (None, outer := grant.get("reservation")):
                self._world.seen["pods taken over by a restored reservation"] += 1
                self._note_cause([key], *self._causes.get(self._outer[key], ()))
                self._outer[key] = outer
            for uuid in books.devices(grant):
                if drain.get("node") or uuid in drain.get("gpus", ()):
                    self._note_cause([key], "Drained")
                if books.cards(ledger)[uuid]["health"] == "Failed":
                    self._note_cause([key], "GPUFailed")
            overuses = "overBudgetSince" in grant or "capBypassedSince" in grant
            if overuses and self._world.settings.overuse_policy == "evict":
                self._note_cause([key], "OverBudget")
            excess = (each for card in books.cards(ledger).values() for each in card.get("excess", ()))
            if any(each["holder"]["uid"] == grant["holder"]["uid"] for each in excess):
                self._note_cause([key], "OverBudget")
            if not books.is_ready(node):
                self._note_cause([key], "NodeLost")

    def _note_cause(self, grant_ids, *reasons):
        for key in grant_ids:
            self._causes.setdefault(key, set()).update(reasons)
