"""Writing a shell script that stands in for a program."""

from pathlib import Path


def script(path: Path, text: str) -> Path:
    path.write_text(text)
    path.chmod(0o755)
    return path
