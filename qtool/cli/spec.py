"""The commands `spec schema` and `spec presets`."""

import json

from qtool.cli.console import console, table


def schema() -> None:
    """Print the spec's JSON Schema.

    Examples:
      qtool spec schema
      qtool spec schema --json
    """
    from qtool.spec import json_schema

    console.result({"schema": json_schema()}, json.dumps(json_schema(), indent=2))


def presets() -> None:
    """Show the specs that have names.

    Examples:
      qtool spec presets
      qtool spec presets --json
    """
    from qtool import spec

    found = spec.presets()
    console.result({"presets": found}, table([(name, json.dumps(value)) for name, value in found.items()]))
