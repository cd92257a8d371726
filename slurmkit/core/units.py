"""Durations and sizes, read as people type them and printed as people read them."""

import math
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


def parse_time_limit(text: str | int, source: str) -> int:
    """Seconds, in whole minutes as Slurm counts. Its bare forms work too: `90`, `30:00`, `1-12`."""
    cleaned = str(text).strip()
    if re.fullmatch(r"\d{1,9}(:\d{1,9})?", cleaned):
        cleaned = f"0:{cleaned}" if ":" in cleaned else f"{cleaned}m"
    elif re.fullmatch(r"\d+-\d+(:\d+)?", cleaned):
        cleaned += ":0" * (2 - cleaned.count(":"))
    try:
        return 60 * math.ceil(parse_duration(cleaned, source) / 60)
    except UsageError:
        raise UsageError(
            f"{source} is {text!r}, which is not a time limit above zero",
            "Write it like 90m, 4h, 04:00:00 or 1-00:00:00. A bare number is minutes.",
        ) from None


def slurm_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{rest:02}"


def parse_memory_mib(text: str | int, source: str) -> int:
    """`64G`, `64 GB`, `64gib` or `1.5T`. As in Slurm, units are powers of 1024 and a bare number is MiB."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b)?)?", str(text).strip().lower())
    if not found or len(found[1]) > 15:
        raise UsageError(f"{source} is {text!r}, which is not a size", "Write it like 64G, 64GB or 500M.")
    return math.ceil(float(found[1]) * 1024.0 ** ("kmgt".index(found[2] or "m") - 1))


def slurm_memory(mib: int) -> str:
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"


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
