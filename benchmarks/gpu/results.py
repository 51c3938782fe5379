"""The rows of a run, and the two files that show them."""

import json
import sys
from pathlib import Path

import aims


def table(rows: list[dict]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return "" if value is None else " ".join(str(value).replace("|", "\\|").split())

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name)) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Results:
    """The rows so far. Both files are written after each one, so a run that is killed keeps what it found."""

    def __init__(self, folder: Path, *, toy: bool, tiny: bool, lacking: dict[str, str]) -> None:
        self.folder = folder
        self.toy = toy
        self.tiny = tiny
        self.lacking = lacking
        self.steps: dict[str, dict] = {}
        self.log = folder / "log.txt"
        self.log.write_text("")
        self.save()

    @property
    def rows(self) -> dict[str, list[dict]]:
        return {name: step["rows"] for name, step in self.steps.items()}

    def add(self, name: str, row: dict, seconds: float = 0.0) -> None:
        step = self.steps.setdefault(name, {"seconds": 0.0, "error": None, "rows": []})
        step["seconds"] = seconds
        step["rows"].append(row)
        if failed := sum("failure" in each for each in step["rows"]):
            step["error"] = f"{failed} of {len(step['rows'])} rows failed"
        if "failure" in row or "lacks" in row:
            print(f"  {name}: {', '.join(map(str, row.values()))}", file=sys.stderr)
        self.save()

    def _aims(self) -> list[dict]:
        return aims.judged(self.rows, tiny=self.tiny)

    def markdown(self) -> str:
        """The aims come last, where a reader of the output's end finds them."""
        parts = [f"Tiny sizes on the {'CPU' if self.toy else 'GPU'}."] if self.tiny else []
        parts += [f"Lacking {requirement}: {found}." for requirement, found in self.lacking.items()]
        for name, step in self.steps.items():
            outcome = f"FAILED: {step['error']}" if step["error"] else "ok"
            parts += [f"## {name}: {outcome} ({step['seconds']:.0f} s)", table(step["rows"])]
        parts += ["## The aims, for Llama-3-8B on an H100", table(self._aims())]
        return "\n\n".join(parts) + "\n"

    def save(self) -> None:
        record = {
            "toy": self.toy,
            "tiny": self.tiny,
            "lacking": self.lacking,
            "launches_per_token_8b": aims.launches_per_token(self.rows),
            "aims": self._aims(),
            "steps": self.steps,
        }
        (self.folder / "results.json").write_text(json.dumps(record, indent=1))
        (self.folder / "results.md").write_text(self.markdown())
