"""What a GPUTeam's status says: what it has, and what is wrong with its terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from gpulease.model.cards import CARD, entry_of, format_cards
from gpulease.model.conditions import find_condition
from gpulease.model.request import names_model
from gpulease.model.team import EntryReport, Team, TeamCondition, TeamStatus
from gpulease.rules.teams import Position

_MOST_NAMED = 100


class TeamFacts(Struct, frozen=True):
    """One team, among the others."""

    position: Position
    members: Sequence[str]
    lost: Mapping[str, str]  # the namespaces that it names and an older team has, with that team
    absent: Sequence[str]  # those that it names and that do not exist
    waiting: int
    teams: Sequence[Team]
    cards: Mapping[str, int]  # how many there are, by model
    stored: TeamStatus
    now: float


def report(facts: TeamFacts) -> dict[str, Any]:
    """The fields of its status that are for people to read."""
    position, entries = facts.position, facts.position.team.entries
    used, borrowed = position.used, position.by_entry(position.borrowed)

    def summary(amounts: Sequence[float]) -> str:
        parts = [(format_cards(n), entry.title) for n, entry in zip(amounts, entries, strict=True) if n]
        return ", ".join(n if len(entries) == 1 else f"{n} {title}" for n, title in parts) or "0"

    rows = [
        EntryReport(
            models=entry.models,
            guaranteed=format_cards(entry.guaranteed),
            limit=format_cards(entry.limit) if entry.limit < math.inf else "",
            used=format_cards(in_use),
            borrowed=format_cards(lent),
        )
        for entry, in_use, lent in zip(entries, used, borrowed, strict=True)
    ]
    return {
        "namespaces": tuple(facts.members[:_MOST_NAMED]),
        "gpus": tuple(rows),
        "guaranteed": summary([entry.guaranteed for entry in entries]),
        "used": summary(used),
        "borrowed": summary(borrowed),
        "waiting": facts.waiting,
        "conditions": (_ready(facts),),
    }


def _ready(facts: TeamFacts) -> TeamCondition:
    problems = [
        found for check in (_conflict, _unknown_namespace, _unknown_model, _oversubscribed) if (found := check(facts))
    ]
    status, before = str(not problems), find_condition(facts.stored.conditions, "Ready")
    return TeamCondition(
        type="Ready",
        status=status,
        reason=problems[0][0] if problems else "Ready",
        message=" ".join(message for _, message in problems),
        observed_generation=facts.position.team.generation,
        last_transition_time=before.last_transition_time if before and before.status == status else int(facts.now),
    )


def _conflict(facts: TeamFacts) -> tuple[str, str] | None:
    for namespace, owner in sorted(facts.lost.items()):
        return "NamespaceConflict", f"The older GPUTeam {owner} has the namespace {namespace}; take it out of one."
    return None


def _unknown_namespace(facts: TeamFacts) -> tuple[str, str] | None:
    if not facts.absent:
        return None
    return "UnknownNamespace", f"There is no namespace {', '.join(facts.absent[:10])}; create it, or correct its name."


def _unknown_model(facts: TeamFacts) -> tuple[str, str] | None:
    team, known = facts.position.team, ", ".join(sorted(facts.cards)[:10]) or "none"
    counted = {entry_of(team.entries, model) for model in facts.cards}
    for at, entry in enumerate(team.entries):
        for name in entry.models:
            if not any(names_model((name,), model) for model in facts.cards):
                return "UnknownModel", f"No card is of the model {name}. Whole words match, and there are: {known}."
        if at not in counted and (entry.models or entry.guaranteed):
            return "UnknownModel", f"No card counts under the entry {entry.title}; each counts under its first match."
    return None


def _oversubscribed(facts: TeamFacts) -> tuple[str, str] | None:
    """Checks, for each of a team's entries, that the guarantees which only its cards can serve fit on them."""
    own = facts.position.team

    def models_of(team: Team, at: int) -> set[str]:
        return {model for model in facts.cards if entry_of(team.entries, model) == at}

    promises = [
        (models_of(team, at), entry.guaranteed) for team in facts.teams for at, entry in enumerate(team.entries)
    ]
    for at, entry in enumerate(own.entries):
        for models in (models_of(own, at), set(facts.cards)) if entry.guaranteed and models_of(own, at) else ():
            promised = sum(amount for theirs, amount in promises if theirs and theirs <= models)
            if promised > CARD * (count := sum(facts.cards[model] for model in models)):
                cards = f"{format_cards(promised)} cards of {', '.join(sorted(models))}"
                return "Oversubscribed", f"The teams are guaranteed {cards}, and there are {count}."
    return None
