from typing import Any

import click

from slurmkit.cli import _jobs
from slurmkit.cli.run import SCRIPT_TAKES_THE_REST


@click.command(context_settings=SCRIPT_TAKES_THE_REST)
@_jobs.resource_options
@_jobs.env_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def shell(command: tuple[str, ...], **options: Any) -> None:
    """Open a shell on a compute node, in the jobs' environment.

    By default it has one node for an hour, with one GPU where the partition has any. `slurmkit run` in it
    uses the whole allocation.
    """
    from slurmkit.core import settings
    from slurmkit.login import interactive

    # The size that the settings give is for training, and would make a shell wait for hours.
    site = settings.load().without(
        "nodes", "gpus_per_node", "cpus_per_task", "mem", "time", "warn_before", "local"
    )
    interactive.shell(_jobs.with_options(site, options), command).replace_this_process()
