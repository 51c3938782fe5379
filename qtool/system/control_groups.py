"""Reading the limits that Linux's control groups (versions 1 and 2) put on a container."""

from collections.abc import Iterator
from pathlib import Path


def read_words(file: Path) -> list[str]:
    """Return the words of a file under /proc or /sys, or none if this system has no such file."""
    try:
        return file.read_text(errors="replace").split()
    except OSError:
        return []


def control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's groups for a controller, such as "cpu", and those of their parents.

    A parent's limit binds its children. Also, a container may see its own group as the root of the mount,
    while /proc gives the host's longer name for it.
    """
    for line in read_words(root / "proc/self/cgroup"):
        # A line is "number:controllers:path". Version 2 has one hierarchy, and names no controllers.
        _, _, entry = line.partition(":")
        controllers, _, path = entry.partition(":")
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield mount / ancestor
