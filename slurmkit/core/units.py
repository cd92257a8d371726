"""Durations and sizes, read as people type them and printed as people read them."""

import re

from slurmkit.core.errors import UsageError

_NUMBER = r"\d+(?:\.\d+)?|\.\d+"
_SECONDS_BY_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_LONGEST_S = 10 * 365 * 86400


def parse_duration(text: str, source: str) -> float:
    """Seconds in `90s`, `1.5h`, `1h 30m`, `04:00:00` or `1-00:00:00`. `source` names the setting."""
    cleaned = str(text).strip().lower()
    seconds = 0.0
    if len(cleaned) > 100:
        pass
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", cleaned):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds = days * 86400 + hours * 3600 + minutes * 60 + rest
    elif re.fullmatch(rf"(?:(?:{_NUMBER})\s*[a-z]+\s*)+", cleaned):
        parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", cleaned)
        if all(unit in _SECONDS_BY_UNIT for _, unit in parts):
            seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in parts)
    if not 0 < seconds <= _LONGEST_S:
        raise UsageError(
            f"{source} is {text!r}, which is not a duration above zero with a unit",
            "Write it like 90s, 10m, 1h30m or 04:00:00.",
        )
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def format_size(size_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"
