from pathlib import Path

import click


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Copy the templates, examples and settings into a folder.

    The templates will use the Python environment that this command runs in. No file is overwritten.
    """
    from slurmkit.login.starter import write_starter

    for path, written in write_starter(folder).items():
        click.echo(f"{'wrote' if written else 'kept '}  {path}")
    click.echo(f"Next, in {folder.absolute()}: sbatch sbatch/run_deepspeed.sh --max-steps 5")
