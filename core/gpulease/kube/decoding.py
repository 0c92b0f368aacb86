"""The API server's JSON, also where a user has nested it deeper than a parser will follow.

The API server keeps an object's `managedFields` as it gets them, thousands of levels deep. One such object would spoil
every list and watch that it is in. gpulease reads nothing near that depth, so what lies below is dropped.
"""

import re
from typing import Any

import orjson

MAX_DEPTH = 100
STRING = rb'"(?:[^"\\]++|\\.)*+"'
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + STRING + rb")*+(?:([\[{])|[\]}])")


def decode(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return orjson.loads(pruned(content))


def pruned(content: bytes) -> bytes:
    """Returns the JSON with null in the place of each object or list that lies deeper than `MAX_DEPTH`."""
    if content.count(b"{") + content.count(b"[") <= MAX_DEPTH:
        return content
    kept, keep_from, position, depth = [], 0, 0, 0
    while bracket := _NEXT_BRACKET.match(content, position):
        position, opens = bracket.end(), bool(bracket[1])
        if opens and depth == MAX_DEPTH:
            kept.append(content[keep_from : position - 1])
        depth += 1 if opens else -1
        if not opens and depth == MAX_DEPTH:
            keep_from = position
    return b"null".join([*kept, content[keep_from:]])
