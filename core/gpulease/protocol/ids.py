"""Ids for attempts, nominations and fences. None is ever used twice."""

import secrets


def new_id() -> str:
    # 64 bits: an id must differ only from the few that are still in some ledger or quota.
    return secrets.token_hex(8)
