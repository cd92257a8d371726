import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and runs.

    \b
      eval "$(slurmkit completion bash)"    # in ~/.bashrc
    """
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(ctx.find_root().command, {}, "slurmkit", "_SLURMKIT_COMPLETE").source())
