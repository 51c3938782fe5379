"""torchchat's flags for a model's file, which are accepted but hidden from the help."""

from collections.abc import Mapping
from typing import Any

import typer

from qtool.cli.options import keyword_parameter
from qtool.errors import InputError
from qtool.system.output import user_path

CHECKPOINT_PATH = keyword_parameter("checkpoint_path", str | None, typer.Option(hidden=True))
ARTIFACT_PATH = keyword_parameter(
    "artifact_path", str | None, typer.Option("--dso-path", "--aoti-package-path", "--pte-path", hidden=True)
)


def with_file_as_model(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """torchchat names a model and then its file. Return the arguments with that file as the model."""
    keywords = dict(arguments)
    checkpoint = keywords.pop(CHECKPOINT_PATH.name, None)
    artifact = keywords.pop(ARTIFACT_PATH.name, None)
    file = artifact or checkpoint
    if file and file != keywords["model"]:
        if not user_path(file).exists():
            raise InputError(f"{file} does not exist. Check the path.")
        keywords["model"] = file
    return keywords
