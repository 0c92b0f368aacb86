"""Reads the operators' counters from Prometheus."""

import json
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
from yarl import URL

from gpulease.model.names import Json
from gpulease.model.usage import CARD_PRICE, CARD_SECONDS, METERED_UNTIL, WORKLOAD_CARD_SECONDS
from gpulease_cli.report.history import Prices, Reading, Series, UsageReport, usage_of
from gpulease_cli.session import Failure
from gpulease_cli.words import listed

TOKEN_VARIABLE = "GPULEASE_PROMETHEUS_TOKEN"
_STEPS = 200
_OTHER_LABELS = ("team", "namespace", "workload", "since")
_TIMEOUT = aiohttp.ClientTimeout(total=120, connect=10)
# What Prometheus and its agents call the labels that tell apart the pods of one Deployment, or two Prometheus replicas.
_DIFFERS_BY_REPLICA = re.compile(
    r"^started$|(^|_)(instance|pod|replica|container|endpoint|node|host|hostname|ip|uid|zone|version|chart|revision)(_|$)"
)
_NO_DATA = (
    "Prometheus has no card-seconds from gpulease's operator for that time; set the chart's "
    "monitoring.serviceMonitor.enabled, and check --match"
)


class Question(NamedTuple):
    """The options of `report --since`."""

    url: str
    seconds: int
    by: str
    labels: Mapping[str, str]  # that pick this cluster's series
    namespace: str | None


async def ask(question: Question, now: float) -> UsageReport:
    url, by = _checked(question.url), question.by
    end = math.ceil(now)
    start, step = end - question.seconds, math.ceil(question.seconds / _STEPS)
    own = {**question.labels, **({"namespace": question.namespace} if question.namespace else {})}
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and (url.user or not token.isprintable()):
        raise Failure(f"{TOKEN_VARIABLE} must be one line, and the URL must then name no user")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers, trust_env=True) as http:

        def latest(name: str, labels: Mapping[str, str]) -> str:
            """Selects a metric's latest value within the step, or the usual five minutes.

            Without it, a replica's last figures would be missed.
            """
            matchers = ",".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items())
            return f"last_over_time({name}{{{matchers}}}[{max(step, 300)}s])"

        async def series_of(query: str) -> list[Json]:
            first = end - step * math.ceil(question.seconds / step)
            return await _call(http, url, {"query": query, "start": str(first), "end": str(end), "step": str(step)})

        counted = latest(WORKLOAD_CARD_SECONDS if by == "workload" else CARD_SECONDS, own)
        check_one_cluster([series["metric"] for series in await series_of(latest(METERED_UNTIL, question.labels))])
        clocks = await series_of(f"max by (started) ({latest(METERED_UNTIL, question.labels)})")
        # `max` is for servers that keep the copies of two Prometheus replicas. A sum would fall when a series ends.
        counters = await series_of(f"max by (started, state, model, {', '.join(_OTHER_LABELS)}) ({counted})")
        prices = await series_of(f"max by (models, currency) ({latest(CARD_PRICE, question.labels)})")
    if not clocks:
        raise Failure(_NO_DATA)
    return usage_of(_runs(clocks, counters, by), start, end, by, _newest(prices))


def check_one_cluster(label_sets: list[Mapping[str, str]]) -> None:
    """The operators of one cluster count the same use, so those of several must never be taken for replicas."""
    names = {name for labels in label_sets for name in labels if not _DIFFERS_BY_REPLICA.search(name)}
    for name in sorted(names, key=lambda name: ("cluster" not in name, name)):
        runs = defaultdict[str, set[str]](set)
        for labels in label_sets:
            runs[labels.get(name, "")].add(labels.get("started", ""))
        # A run that was scraped both with and without the label shows that somebody has added it meanwhile.
        if any(runs.get("", set()) & started for value, started in runs.items() if value):
            del runs[""]
        if len(runs) > 1:
            choices = listed([shlex.quote(f"{name}={value}") for value in sorted(runs)], 12, last="or")
            raise Failure(f"Prometheus has the figures of {len(runs)} clusters; choose one with --match {choices}")


def _checked(text: str) -> URL:
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise Failure("--prometheus is not an address; write one like http://localhost:9090")
    return url


async def _call(http: aiohttp.ClientSession, url: URL, form: Mapping[str, str]) -> list[Json]:
    shown = url.with_user(None).with_query(None)
    try:
        async with http.post(url / "api/v1/query_range", data=form) as response:
            if response.status in (401, 403):
                raise Failure(f"{shown} wants a login; put a user in the URL, or a token in {TOKEN_VARIABLE}")
            body = await response.json()
    except (aiohttp.ContentTypeError, ValueError) as error:
        raise Failure(f"{shown} does not answer as Prometheus does; give its address without /graph or /api") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Failure(f"cannot reach Prometheus at {shown}; try `kubectl port-forward` ({error})") from error
    if not isinstance(body, dict) or body.get("status") != "success":
        raise Failure(f"{shown} refuses the query: {body.get('error') if isinstance(body, dict) else body}")
    return list(body["data"]["result"])


def _runs(clocks: list[Json], counters: list[Json], by: str) -> dict[float, list[Reading]]:
    values = defaultdict[tuple[str, float], dict[Series, float]](dict)
    for counter in counters:
        labels = counter["metric"]
        group = f"{labels['namespace']}/{labels[by]}" if by == "workload" else labels.get(by, "")
        rest = tuple(labels.get(name, "") for name in _OTHER_LABELS)
        series = Series(labels["state"], group, labels.get("model", ""), rest)
        for step, value in counter["values"]:
            values[labels["started"], step][series] = float(value)
    return {
        float(started): [Reading(float(until), values[started, step]) for step, until in series["values"]]
        for series in clocks
        for started in [series["metric"]["started"]]
    }


def _newest(prices: list[Json]) -> Prices:
    """Today's prices count for the whole time."""
    last = max((series["values"][-1][0] for series in prices), default=0)
    current = [series for series in prices if series["values"][-1][0] == last]
    by_name = {series["metric"]["models"]: float(series["values"][-1][1]) for series in current}
    return Prices(by_name, current[0]["metric"].get("currency", "") if current else "")
