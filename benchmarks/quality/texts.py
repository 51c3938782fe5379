"""The calibration and evaluation tokens."""

import hashlib
import json
import sysconfig
from pathlib import Path

LENGTH = 512
WINDOWS = 16
MODULES = ("argparse", "calendar", "difflib", "fractions", "heapq", "ipaddress", "shutil", "tarfile")
LICENCES = ("Apache-2.0", "Artistic", "CC0-1.0", "GFDL-1.3", "GPL-3", "MPL-2.0")
CODE = [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in MODULES]
LEGAL = [Path("/usr/share/common-licenses", name) for name in LICENCES]

Windows = list[list[int]]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def prepare(
    model: str, calibration: Path, sequences: int, domains: dict[str, list[Path]], scored: int
) -> tuple[str, Windows, dict[str, Windows]]:
    """The model's folder, the calibration windows, and each domain's."""
    from qtool import hub
    from qtool.evaluate import scores
    from qtool.models.opening import open_pretrained
    from qtool.system.text import read_lines

    folder = hub.resolve(model).path.absolute()
    tokenizer = open_pretrained(folder).tokenizer

    def spread(files: list[Path], count: int) -> Windows:
        text = "\n".join("".join(read_lines(file)) for file in files)
        found = scores.spread(
            scores.windows(tokenizer.encode(text, special_tokens=False), tokenizer.prefix, LENGTH), count
        )
        if sum(map(len, found)) < count * LENGTH:
            raise ValueError(f"{', '.join(map(str, files))}: fewer than {count} x {LENGTH} tokens.")
        return found

    tokens = spread([calibration], sequences)
    for name, files in domains.items():
        if any(file.read_bytes() == calibration.read_bytes() for file in files):
            raise ValueError(f"The {name} text is the calibration text. Evaluate on another.")
    return str(folder), tokens, {name: spread(files, scored) for name, files in domains.items()}
