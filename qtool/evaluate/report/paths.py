"""A report is made to be shared, so it names files without saying where on this machine they lie."""

import re
from collections.abc import Iterable
from pathlib import Path

# This matches the folders of a path that starts with / or ~/, but not those of a URL or a relative path.
_FOLDERS = re.compile(r"(?<![\w:/.<~])~?/(?:[^\s/]+/)+")


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Return a distinct name for each file: its path if that is below the current folder, else its name."""
    names: dict[str, str] = {}
    for given in paths:
        path = Path(given)
        name = path.name if path.is_absolute() or ".." in path.parts else given
        unique = name
        number = 1
        while unique in names.values():
            number += 1
            unique = f"{name} ({number})"
        names[given] = unique
    return names


def without_folders(message: str, known: Iterable[Path]) -> str:
    """Cut each absolute path to its last part. Only the `known` ones can be found if they hold spaces."""
    folders = {str(folder) for path in known for folder in path.absolute().parents if folder.name}
    for folder in sorted(folders, key=len, reverse=True):
        message = re.sub(rf"(?<![\w/.]){re.escape(folder)}/", "", message)
    return _FOLDERS.sub("", message)
