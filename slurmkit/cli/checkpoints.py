from pathlib import Path
from typing import TYPE_CHECKING

import click

from slurmkit.cli._shared import json_option, print_json

if TYPE_CHECKING:
    from slurmkit.login.checkpoints import Entry


@click.command()
@click.argument("run", required=False)
@click.option("--verify", is_flag=True, help="Read every file and compare its checksum.")
@click.option(
    "--export",
    "target",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the weights as safetensors into this new folder, for from_pretrained.",
)
@click.option(
    "--step", type=int, metavar="N", help="Only this checkpoint.  [default: all; the newest for --export]"
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="The export's precision.  [default: as saved]",
)
@json_option
def checkpoints(
    run: str | None, verify: bool, target: Path | None, step: int | None, dtype: str | None, as_json: bool
) -> None:
    """List, verify or export a run's checkpoints.

    RUN is a directory, a name or a job id; left out, the latest run. Exits with 1 if one is damaged.
    """
    from dataclasses import asdict

    from slurmkit.login.checkpoints import entries, export, find_store

    if dtype and target is None:
        raise click.UsageError("--dtype needs --export DIR.")
    store = find_store(run)
    if target is not None:
        entry = export(store, target, step=step, dtype=dtype)
        if as_json:
            print_json({**asdict(entry), "export": target.expanduser().resolve()})
        else:
            click.echo(f"Exported step {entry.step} to {target}")
        return
    found = entries(store, step=step, verify=verify)
    if as_json:
        print_json([asdict(entry) for entry in found])
    else:
        click.echo(f"{store.path}\n{_table(found)}" if found else f"{store.path} has no checkpoints yet.")
    raise SystemExit(int(any(entry.problems for entry in found)))


def _table(found: list["Entry"]) -> str:
    import time

    from slurmkit.core.units import format_size

    rows = [("STEP", "SAVED", "SIZE", "KIND", "RANKS", "STATE")]
    for entry in found:
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time)) if entry.time else "-"
        size = "-" if entry.size_bytes is None else format_size(entry.size_bytes)
        state = "verified" if entry.verified else "committed"
        if entry.problems:
            more = len(entry.problems) - 1
            state = f"damaged: {entry.problems[0]}" + (f", and {more} more" if more else "")
        rows.append((str(entry.step), saved, size, entry.kind or "-", str(entry.world_size or "-"), state))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
