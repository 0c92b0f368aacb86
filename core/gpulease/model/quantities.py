"""Amounts of memory and lengths of time, as people type them and as we print them."""

import math
import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from gpulease.model.request import InvalidRequest

MIB = 1 << 20
MAX_MEMORY_MIB = 1 << 20
MAX_DURATION = 3650 * 86400

_MAX_LENGTH = 40
_SMALLEST_BARE_NUMBER = 64  # that was ever stored
_LARGEST_CARD_GIB = 512
_MOST_TOTAL_MIB = 1 << 110  # beyond what the 24 characters of a quota's field can say
_NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"
_MEMORY = re.compile(rf"(?P<sign>[+-]?)(?P<number>{_NUMBER}) *(?P<unit>[A-Za-z% ]*)")
_DURATION_PART = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_BINARY_UNITS = {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40, "pi": 1 << 50}
_DECIMAL_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TIME_WORDS = {"day": "d", "hour": "h", "hr": "h", "minute": "m", "min": "m", "second": "s", "sec": "s"}
_MEMORY_FORMS = "write it like 8Gi, 1536Mi or 50%"
_TOTAL_FORMS = "write a size with a unit, such as 80Gi, 512Mi or 1.5Ti, or 0 to allow none"
_DURATION_FORMS = "write it like 90s, 30m, 2h, 1d or 1h30m"


class Memory(NamedTuple):
    """Exactly one of `mib` and `percent` is set.

    `objection` is why this spelling is refused in anything new. Stored objects have such spellings, and must open.
    """

    mib: int | None = None
    percent: float | None = None
    warning: str | None = None
    objection: str | None = None

    def checked(self) -> "Memory":
        """For what somebody has just written. Raises InvalidRequest."""
        if self.objection:
            raise InvalidRequest(self.objection)
        return self


def quoted(text: str) -> str:
    """A user's text, short and with invisible characters spelled out, fit for a message or a terminal."""
    return ascii(text if len(text) <= 64 else text[:61] + "...")


def parse_total(text: str) -> Memory:
    """Memory over many cards, as a quota gives it: in a pod's spellings, but of any size, and 0 for none."""
    plain = _plain(text, _TOTAL_FORMS)
    if (match := _MEMORY.fullmatch(plain)) and Fraction(match["number"]) == 0:
        return Memory(mib=0)
    if plain.endswith("%"):
        raise InvalidRequest(f"{quoted(text)} is a share of a card, and this counts over many; {_TOTAL_FORMS}")
    return parse_memory(text, most_mib=_MOST_TOTAL_MIB)


def parse_memory(text: str, most_mib: int = MAX_MEMORY_MIB) -> Memory:
    plain = _plain(text, _MEMORY_FORMS)
    match = _MEMORY.fullmatch(plain)
    if match is None:
        raise InvalidRequest(f"{quoted(text)} is not an amount of memory; {_memory_hint(plain)}")
    digits, unit = match["number"], match["unit"].replace(" ", "")
    number = Fraction(digits)
    if number == 0:
        raise InvalidRequest(f"{quoted(text)} is zero; ask for more, or leave it out and set gpus for whole cards")
    if match["sign"] == "-":
        raise InvalidRequest(f"{quoted(text)} is negative; did you mean {digits}{unit}?")
    if unit == "%":
        memory = _percent(text, number)
    elif unit:
        memory = _with_unit(text, digits, number, unit, most_mib)
    else:
        memory = _bare_number(text, digits, number, most_mib)
    if match["sign"] and not memory.objection:
        change = "a sign means a change, which only `kubectl gpulease resize` makes"
        return memory._replace(objection=f"{quoted(text)} has a sign, and {change}; write the whole size")
    return memory


def _percent(text: str, number: Fraction) -> Memory:
    if number > 100:
        raise InvalidRequest(f"{quoted(text)} is more than a card; it is a share of each card, so set gpus for more")
    return Memory(percent=math.ceil(number * 1000) / 1000)


def _bare_number(text: str, digits: str, number: Fraction, most_mib: int) -> Memory:
    share = f" or {float(number * 100):g}%" if number <= 1 else ""
    objection = f"{quoted(text)} has no unit, so it would mean MiB; did you mean {digits}Gi{share}?"
    if number < _SMALLEST_BARE_NUMBER:
        raise InvalidRequest(objection)
    if number < _LARGEST_CARD_GIB:
        return Memory(mib=math.ceil(number), objection=objection)
    is_total = most_mib > MAX_MEMORY_MIB
    if not is_total and _SMALLEST_BARE_NUMBER * MIB <= number <= MAX_MEMORY_MIB * MIB:
        likely = format_mib(math.ceil(number / MIB))
        raise InvalidRequest(f"{quoted(text)} has no unit, so it would mean MiB, not bytes; did you mean {likely}?")
    warning = (
        f"{quoted(text)} has no unit, so it means MiB; write {digits}Mi, or {digits}Gi for GiB" if is_total else None
    )
    return Memory(mib=_within_limit(text, math.ceil(number), most_mib, _MEMORY_FORMS), warning=warning)


def _with_unit(text: str, digits: str, number: Fraction, unit: str, most_mib: int) -> Memory:
    if unit == "m":
        raise InvalidRequest(f"{quoted(text)} means thousandths of a byte in Kubernetes; did you mean {digits}Mi?")
    symbol = unit.lower().removesuffix("b")
    if not symbol:
        likely = format_mib(math.ceil(number / MIB if number >= MIB else number))
        raise InvalidRequest(f"{quoted(text)} is in bytes, but GPU memory is booked in MiB; did you mean {likely}?")
    factor = _BINARY_UNITS.get(symbol) or _DECIMAL_UNITS.get(symbol)
    if factor is None:
        raise InvalidRequest(f"{quoted(text)} has an unknown unit; {_MEMORY_FORMS}")
    smaller_unit = f"did you mean {digits}{'Gi' if symbol[0] == 't' else 'Mi'}?"
    mib = _within_limit(
        text, math.ceil(number * factor / MIB), most_mib, _MEMORY_FORMS if symbol[0] in "km" else smaller_unit
    )
    if symbol in _BINARY_UNITS:
        return Memory(mib=mib)
    binary = f"{digits}{symbol.upper()}i"
    return Memory(mib=mib, warning=f"{quoted(text)} is a decimal size, {mib} MiB; write {binary} for the binary one")


def _within_limit(text: str, mib: int, most_mib: int, hint: str) -> int:
    if mib > most_mib:
        most = "1 TiB for each GPU" if most_mib == MAX_MEMORY_MIB else "any cluster has"
        raise InvalidRequest(f"{quoted(text)} is more than {most}; {hint}")
    return mib


def _memory_hint(plain: str) -> str:
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+ *[A-Za-z]*", plain):
        return f"did you mean {plain.replace(',', '')}?"
    if re.fullmatch(r"[0-9]+,[0-9]+ *[A-Za-z%]*", plain):
        return f"did you mean {plain.replace(',', '.')}?"
    return _MEMORY_FORMS


def parse_duration(text: str) -> int:
    """Whole seconds, rounded up."""
    plain = _plain(text, _DURATION_FORMS)
    if plain == "0":
        return 0
    if re.fullmatch(_NUMBER, plain):
        raise InvalidRequest(f"{quoted(text)} has no unit; did you mean {plain}s, {plain}m or {plain}h?")
    if re.fullmatch(rf"({_NUMBER}) *M", plain):
        raise InvalidRequest(f"{quoted(text)} could be minutes or months; write {plain.lower()}, or days such as 30d")
    parts = _DURATION_PART.findall(plain.lower())
    if not parts or _DURATION_PART.sub("", plain.lower()):
        raise InvalidRequest(f"{quoted(text)} is not a duration; {_DURATION_FORMS}")
    if any(unit not in _SECONDS for _, unit in parts):
        raise InvalidRequest(f"{quoted(text)} has an unknown unit; {_duration_hint(parts)}")
    seconds = math.ceil(sum(Fraction(number) * _SECONDS[unit] for number, unit in parts))
    if seconds > MAX_DURATION:
        raise InvalidRequest(f"{quoted(text)} is more than ten years; leave it out for no limit")
    return seconds


def _duration_hint(parts: list[tuple[str, str]]) -> str:
    shortened = [(number, _TIME_WORDS.get(unit.removesuffix("s"), unit)) for number, unit in parts]
    if all(unit in _SECONDS for _, unit in shortened):
        return f"did you mean {''.join(number + unit for number, unit in shortened)}?"
    return _DURATION_FORMS


def _plain(text: str, forms: str) -> str:
    """Pasted text brings no-break spaces, which are harmless, and look-alike digits, which are refused."""
    if len(text) > _MAX_LENGTH:
        raise InvalidRequest(f"{quoted(text)} is too long; {forms}")
    plain = " ".join(text.split())
    if not plain:
        raise InvalidRequest(f"the value is empty; {forms}")
    if odd := next((character for character in plain if not " " <= character <= "~"), None):
        name = unicodedata.name(odd, "a control character").lower()
        raise InvalidRequest(f"{quoted(text)} contains U+{ord(odd):04X} ({name}); retype it in plain ASCII")
    return plain


def format_mib(mib: int) -> str:
    """Exact, so that parsing it gives the same amount."""
    return f"{mib // 1024}Gi" if mib and mib % 1024 == 0 else f"{mib}Mi"


def format_duration(seconds: float) -> str:
    """Exact to the second: `90` gives `1m30s`."""
    left = max(0, round(seconds))
    text = ""
    for unit, length in _SECONDS.items():
        count, left = divmod(left, length)
        if count:
            text += f"{count}{unit}"
    return text or "0s"
