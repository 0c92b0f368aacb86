"""Reads a waiting pod's reason back out of kube-scheduler's English. For display only: nothing schedules on it."""

import re

from gpulease.model.reasons import REFUSALS, Reason, failure_text, nearest, sentence

_SHORT_OF_OTHER_RESOURCES = re.compile(r"Insufficient (?!gpulease\.io/(capped-)?slot)|Too many pods")
# From here on, a reason says only that the offered nodes were the wrong ones.
_ABOUT_NODES = list(REFUSALS)[list(REFUSALS).index(Reason.NOT_OFFERED) :]


def scheduler_verdict(message: str) -> str:
    """Returns kube-scheduler's message without the part on kube-scheduler's own preemption, which can never help with
    GPU memory.
    """
    return re.split(r" (?:no new claims to deallocate, )?preemption: ", message)[0]


def explain_scheduler_message(message: str) -> tuple[Reason, str]:
    """A waiting pod's reason and message, from its PodScheduled condition."""
    if not message:
        return Reason.SCHEDULING, "Waiting for kube-scheduler."
    message = scheduler_verdict(message)
    ours = {reason for reason in REFUSALS if failure_text(reason) in message}
    if not ours:
        return Reason.UNSCHEDULABLE, message
    reason = nearest(ours)
    if reason in _ABOUT_NODES and _SHORT_OF_OTHER_RESOURCES.search(message):
        return Reason.UNSCHEDULABLE, message  # the right node may be one that the extender was never offered
    return reason, sentence(reason)
