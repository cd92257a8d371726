"""A certificate for the terminal. It starts from the JSON form, which is how one comes back from a job."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from slurmkit.analysis.check.thresholds import DEFAULTS, figure


def render(certificate: Mapping[str, Any]) -> str:
    nodes = certificate["nodes"]
    metrics = [name for name in DEFAULTS if any(name in node["metrics"] for node in nodes)]
    rows = [["node", "result", "gpus", *metrics]]
    for node in nodes:
        values = [figure(node["metrics"][name]) if name in node["metrics"] else "-" for name in metrics]
        result = node["failure"] if node["result"] == "failed" else node["result"]
        rows.append([node["node"], result, _gpus(node["facts"]), *values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    reasons = [f"{node['node']}: {reason}" for node in nodes for reason in node["reasons"]]
    notes = [f"note: {note}" for note in certificate["notes"]]
    counts = Counter(node["result"] for node in nodes)
    summary = [", ".join(f"{counts[result]} {result}" for result in sorted(counts, reverse=True)) + "."]
    if certificate["exclude"]:
        summary.append(f"--exclude={certificate['exclude']}")
    return "\n\n".join("\n".join(lines) for lines in (table, reasons, notes, summary) if lines)


def _gpus(facts: Mapping[str, Any]) -> str:
    return f"{facts['gpus']} x {facts.get('gpu_name') or 'GPU'}" if facts.get("gpus") else "-"
