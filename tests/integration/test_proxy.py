"""The fault proxy does what the other tests rely on. The node agents' calls serve as the traffic."""

from tests.support.calls import LEDGER_WRITE, matching
from tests.support.waiting import consistently, eventually, eventually_equal


def test_a_refused_write_never_lands(scene, proxy):
    with proxy.refuse(LEDGER_WRITE, by="nodes") as fault:
        node = scene.node("8Gi", wait=False)
        assert fault.wait(2).status is None
        assert node.cards == []
    eventually(lambda: node.cards)


def test_a_stalled_write_lands_after_its_sender_has_died(scene, cluster, proxy):
    fault = proxy.stall(LEDGER_WRITE, by="nodes")
    node = scene.node("8Gi", wait=False)
    fault.wait()
    cluster.stop("nodes")
    assert node.cards == []
    assert fault.lift()[0] == 200
    assert len(node.cards) == 1


def test_a_write_lands_although_its_reply_is_stalled(scene, proxy):
    fault = proxy.stall_reply(LEDGER_WRITE, by="nodes", times=1)
    node = scene.node("8Gi", wait=False)
    assert fault.wait().status == 200
    assert len(node.cards) == 1


def test_a_sender_hears_nothing_of_a_write_whose_reply_is_lost(scene, cluster, proxy):
    fault = proxy.lose_reply(matching("create", "gpuledgers"), by="nodes")
    scene.node("8Gi")
    assert fault.wait().status == 201
    assert "no answer" in cluster.log("nodes")


def test_a_frozen_watch_keeps_a_cache_stale(scene, proxy):
    with proxy.freeze_watches("nodes", by="nodes"):
        node = scene.node("8Gi", wait=False)
        consistently(lambda: not node.ledger.exists, 1)
    eventually(lambda: node.cards)


def test_a_watch_that_is_cut_or_has_expired_is_listed_again(scene, proxy):
    lists = matching("list", "gpuledgers")
    scene.node("8Gi")
    proxy.forget_calls()
    assert proxy.cut_watches("gpuledgers", by="nodes") == 1
    eventually(lambda: proxy.calls(matching("watch", "gpuledgers"), by="nodes"))
    assert len(proxy.calls(lists, by="nodes")) == 1
    eventually(lambda: proxy.expire_watches("gpuledgers", by="nodes"))
    eventually_equal(lambda: len(proxy.calls(lists, by="nodes")), 2)
