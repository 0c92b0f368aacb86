"""What a node remembers of its self-tests, and which features it may offer by them."""

import json
import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from gpulease.model.card import Card, SelfTest
from gpulease.model.names import CAP_FEATURE, PARK_FEATURE
from gpulease.model.stored import decode, encode

log = logging.getLogger(__name__)

FILE_NAME = "selftest.json"
TESTED_FEATURES = (CAP_FEATURE, PARK_FEATURE)

# A failure may have been a passing shortage, so the first retry comes soon. Each further one waits twice as long.
FIRST_RETRY = 120.0
LONGEST_RETRY = 6 * 3600.0


class SelfTestHistory:
    """The last result for each model of card. It is kept in a file, so it outlasts the plugin and the ledger."""

    def __init__(self, path: Path | None, results: Iterable[SelfTest] = ()) -> None:
        """Without a `path`, as on a simulated node, it lasts as long as this object does."""
        self._path = path
        self._results = {result.model: result for result in results}
        self._inherited: tuple[str, ...] | None = None  # what stands for a model that has no result yet
        if path:
            self._load(path)

    def last(self, model: str) -> SelfTest | None:
        return self._results.get(model)

    def add(self, result: SelfTest) -> None:
        self._results[result.model] = result
        self._save()

    def inherit(self, features: Collection[str]) -> None:
        """Notes what the node offered before it had a history, as under release 5ffce4e. Later calls do nothing."""
        if self._inherited is None:
            self._inherited = tuple(feature for feature in TESTED_FEATURES if feature in features)
            if self._inherited:
                self._save()

    def results_for(self, cards: Iterable[Card]) -> tuple[SelfTest, ...]:
        models = sorted({card.model for card in cards if card.is_shared_gpu})
        return tuple(self._results[model] for model in models if model in self._results)

    def proven_features(self, cards: Collection[Card]) -> set[str]:
        """Returns the features that work on every model.

        A result stands until the next, even if the driver has changed since.
        """
        proofs = [_proven_by(result) for result in self.results_for(cards)]
        if not proofs or any(card.can_be_self_tested and card.model not in self._results for card in cards):
            proofs.append(set(self._inherited or ()))
        return set.intersection(*proofs)

    def _load(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_bytes())
            results = {result.model: result for result in (decode(SelfTest, body) for body in stored["results"])}
            inherited = tuple(feature for feature in TESTED_FEATURES if feature in stored["inherited"])
        except FileNotFoundError:
            return
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            log.warning("%s cannot be read, so the node counts as untested: %r", path, error)
            return
        self._results, self._inherited = results, inherited

    def _save(self) -> None:
        if self._path is None:
            return
        stored = {"results": list(map(encode, self._results.values())), "inherited": self._inherited or ()}
        draft = self._path.with_suffix(".draft")
        try:
            with draft.open("w") as file:
                json.dump(stored, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            log.warning(
                "%s cannot be written, so the node will test itself again after a restart: %s", self._path, error
            )


def retry_time(result: SelfTest) -> float:
    """When a failed test is to run again."""
    doublings = min(max(result.failures - 1, 0), 32)
    return result.tested_at + min(FIRST_RETRY * (1 << doublings), LONGEST_RETRY)


def _proven_by(result: SelfTest) -> set[str]:
    if result.cap_failure:
        return set()
    return {CAP_FEATURE, PARK_FEATURE} if result.tried_parking and not result.park_failure else {CAP_FEATURE}
