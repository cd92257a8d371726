import click

from slurmkit.cli._shared import json_option, print_json


@click.command()
@click.argument("run", required=False)
@json_option
def status(run: str | None, as_json: bool) -> None:
    """Show the state of one run, or of all.

    RUN is a directory, a name or a job id.
    """
    from dataclasses import asdict
    from pathlib import Path

    from slurmkit.core import catalog
    from slurmkit.login.status import statuses

    found = statuses([catalog.find_run(run)] if run else catalog.known_runs())
    if as_json:
        print_json(asdict(found[0]) if run else [asdict(one) for one in found])
        return
    rows = [("RUN", "STATE", "STEP", "ATTEMPTS", "JOB", "")]
    for one in found:
        step = f"{one.step}/{one.max_steps}" if one.max_steps else str(one.step)
        rows.append((Path(one.run_dir).name, one.state, step, str(one.attempts), one.job_id or "-", one.note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
