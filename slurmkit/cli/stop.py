import click

from slurmkit.cli._shared import complete_run, json_option, print_json


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=complete_run)
@click.option("--now", is_flag=True, help="Do not save first.")
@json_option
def stop(runs: tuple[str, ...], now: bool, as_json: bool) -> None:
    """Save a run, then end it.

    Waits until it has ended. `slurmkit resume` continues it. An array's id stops all of its runs.
    """
    from slurmkit.cli._tables import status_table
    from slurmkit.core import catalog
    from slurmkit.login import stopping

    chosen = list(dict.fromkeys(run for name in runs for run in catalog.find_runs(name)))
    stopping.warn_of_namesakes(runs, chosen)
    found = stopping.stop(chosen, now)
    if as_json:
        print_json(vars(found[0]) if len(found) == 1 else [vars(one) for one in found])
    else:
        click.echo(status_table(found))
