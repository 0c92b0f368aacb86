"""One log line for each decision that changes who has which room, so that a search for a pod's name tells its story."""

import json
import logging
import re

from gpulease.model.shares import Holder

log = logging.getLogger("gpulease.decisions")

_BARE = re.compile(r"[\w./:,-]+", re.ASCII)


def log_decision(decision: str, holder: Holder, node: str, reason: str, **details: object) -> None:
    """Logs one decision in logfmt. Empty details are left out."""
    fields = {"decision": decision, "holder": holder, "node": node, "reason": reason}
    fields |= {key: value for key, value in details.items() if value}
    log.info("%s", " ".join(f"{key}={_quoted(str(value))}" for key, value in fields.items()))


def _quoted(text: str) -> str:
    """A message can come from another admission webhook, and must not be able to forge a line."""
    return text if _BARE.fullmatch(text) else json.dumps(text)
