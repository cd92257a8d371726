from typing import Any

import click

from slurmkit.cli import _jobs
from slurmkit.cli._shared import complete_run
from slurmkit.cli.run import workload_options


@click.command()
@click.argument("run", shell_complete=complete_run)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS...]")
@_jobs.resource_options
@workload_options
@click.option("--refreeze", is_flag=True, help="Take the code as it is now, in place of the run's copy.")
@click.option("--force", is_flag=True, help="Start a finished run again with the same arguments.")
@_jobs.sending_options
def resume(run: str, arguments: tuple[str, ...], force: bool, refreeze: bool, **options: Any) -> None:
    """Continue a stopped, paused or failed run.

    It asks for the same resources, except where options say otherwise. ARGS replace the script's arguments
    of the same name, or are added.

    \b
      slurmkit resume sft --nodes 4
      slurmkit resume sft -- --max-steps 10000
    """
    from slurmkit.core import catalog
    from slurmkit.core.settings import Settings
    from slurmkit.login import launching, resuming

    dry_run, wait, as_json = map(options.pop, ("dry_run", "wait", "as_json"))
    results_file = _jobs.check_results_file(options.pop("results_file"))
    found = catalog.find_run(run)
    changes = _jobs.with_options(Settings(), options, found.job().get("job", {}).get("nodes", 1))
    with resuming.draft(found, changes, arguments, force=force, refreeze=refreeze) as draft:
        if dry_run:
            _jobs.show_draft(draft, as_json)
            return
        runs = launching.launch(draft)
    summary = _jobs.describe(runs, is_array=False)
    _jobs.announce(summary, as_json)
    _jobs.conclude(runs, summary, wait or bool(draft.job.local), results_file, as_json)
