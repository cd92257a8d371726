"""How good a measurement has to be: a number, or a share of the median over comparable nodes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high, median_low

from slurmkit.core.errors import UsageError, near_miss

DURATION = "workload_s"  # The one metric of which less is better.
_START_UP_JITTER_S = 5


@dataclass(frozen=True)
class Threshold:
    value: float
    relative: bool = True


Thresholds = Mapping[str, Threshold]
# Wide enough for the spread among healthy nodes. Storage and Ethernet are shared with other jobs.
DEFAULTS: Thresholds = {
    "matmul_tflops": Threshold(0.8),
    "cpu_matmul_tflops": Threshold(0.3),
    "host_to_gpu_gb_s": Threshold(0.6),
    "write_gb_s": Threshold(0.1),
    "tcp_gb_s": Threshold(0.1),
    "node_bus_gb_s": Threshold(0.7),
    "bus_gb_s": Threshold(0.7),
    "cpu_node_bus_gb_s": Threshold(0.1),
    "cpu_bus_gb_s": Threshold(0.2),
    DURATION: Threshold(1.5),
}


def parse_thresholds(texts: Iterable[str]) -> Thresholds:
    """The defaults, changed by settings such as `bus_gb_s=300`, `bus_gb_s=90%` or `bus_gb_s=off`."""
    chosen = dict(DEFAULTS)
    for text in texts:
        name, _, value = (part.strip().lower() for part in text.partition("="))
        name = name.replace("-", "_")
        if name not in DEFAULTS:
            hint = near_miss(name, DEFAULTS) or f"The metrics are {', '.join(DEFAULTS)}."
            raise UsageError(f"--threshold is {text!r}, which names no metric", hint)
        if value == "off":
            chosen.pop(name, None)
            continue
        if not (number := re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(%?)", value)):
            hint = f"Write {name}=NUMBER, {name}=80% for a share of the median, or {name}=off."
            raise UsageError(f"--threshold is {text!r}", hint)
        threshold = Threshold(float(number[1]) / (100 if number[2] else 1), relative=bool(number[2]))
        if threshold.relative and (threshold.value < 1 if name == DURATION else threshold.value > 1):
            hint = f"Give 100% or {'more' if name == DURATION else 'less'}."
            raise UsageError(f"--threshold is {text!r}, which even the median node would miss", hint)
        chosen[name] = threshold
    return chosen


def best(measurements: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Noise only ever slows a measurement down, so the best one tells most about the hardware."""
    found: dict[str, float] = {}
    for metrics in measurements:
        for name, value in metrics.items():
            found[name] = (min if name == DURATION else max)(value, found.get(name, value))
    return found


def medians(peers: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Of an even number, the better middle one: one slow node of two must not set the standard."""
    return {
        name: (median_low if name == DURATION else median_high)([one[name] for one in peers if name in one])
        for name in {name for one in peers for name in one}
    }


def violations(metrics: Mapping[str, float], usual: Mapping[str, float], thresholds: Thresholds) -> list[str]:
    found = []
    for name, value in metrics.items():
        if not (threshold := thresholds.get(name)):
            continue
        limit, stated = threshold.value, f"the threshold of {threshold.value:g}"
        if threshold.relative:
            median = usual.get(name, value)
            limit, stated = limit * median, f"{threshold.value:.0%} of the median of {figure(median)}"
            limit = max(limit, median + _START_UP_JITTER_S) if name == DURATION else limit
        if value > limit if name == DURATION else value < limit:
            found.append(f"{name} is {figure(value)}, {'above' if name == DURATION else 'below'} {stated}")
    return found


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
