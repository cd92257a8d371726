"""Options and output that several commands have in common."""

import json
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on stdout.")


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2, default=str))
