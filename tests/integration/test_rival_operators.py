"""An operator that is behind, in its cache or on its clock, takes back nothing that another has recorded."""

from gpulease.model.reasons import Reason
from tests.support.calls import LEASE_WRITE, POD_READ
from tests.support.waiting import eventually


def test_one_that_has_not_seen_the_bind_leaves_the_lease_active(cluster, proxy, scene):
    scene.node("8Gi")
    holder = scene.running_pod("8Gi")
    waiter = scene.pod("8Gi").wait_pending(Reason.WAITING_FOR_MEMORY)
    cluster.start("operator-1")
    proxy.freeze_watches("pods", by="operator-1")
    proxy.forget_calls()
    holder.delete()
    waiter.lease.wait_active()
    eventually(lambda: proxy.calls(lambda call: POD_READ(call) and call.name == waiter.name, by="operator-1"))
    written = proxy.calls(lambda call: LEASE_WRITE(call) and call.name == waiter.lease.name and call.status == 200)
    phases = [call.body["status"]["phase"] for call in written]
    assert set(phases[phases.index("Active") :]) == {"Active"}


def test_one_whose_clock_is_behind_does_not_reprieve_an_expired_lease(scene):
    scene.node("8Gi")
    pod = scene.running_pod("8Gi", ttl="1h")
    lease = pod.lease.wait_active()
    by_a_faster_clock = {"phase": "Revoking", "reason": "Expired", "revokedAt": lease.status["expiresAt"]}
    lease.patch({"status": by_a_faster_clock}, sub="status")
    pod.wait_gone()
    lease.wait_phase("Ended", "Expired")
