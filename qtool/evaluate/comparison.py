"""What `compare` finds: a row for each model, and the table that the terminal and the page both show."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

COLUMNS = ("Model", "MB", "Bits", "KL", "Std. error", "Top-1", "Prefill/s", "Decode/s")


@dataclass(frozen=True)
class Row:
    """One model. If it could not be made or scored, `error` says why, and it has no figures."""

    name: str
    path: Path | None = None
    """This is None for a spec whose output was not kept."""
    size_bytes: int | None = None
    bits_per_weight: float | None = None
    """This counts every byte of the model's files."""
    kl: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None
    perplexity: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    kernels: list[str] = field(default_factory=list)
    error: str | None = None

    def cells(self) -> tuple[str, ...]:
        """Return the text under each of `COLUMNS`."""
        figures = (
            (None if self.size_bytes is None else self.size_bytes / 1e6, ".1f"),
            (self.bits_per_weight, ".2f"),
            (self.kl, ".4f"),
            (self.kl_standard_error, ".4f"),
            (self.top1_agreement, ".1%"),
            (self.prefill_tokens_per_second, ".0f"),
            (self.decode_tokens_per_second, ".1f"),
        )
        return self.name, *("" if figure is None else format(figure, form) for figure, form in figures)

    def data(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path.absolute()) if self.path else None}


@dataclass(frozen=True)
class Comparison:
    """`rows` has the specs and then the files, each in the order given. Every KL is from `original`."""

    original: Row
    rows: list[Row]
    texts: list[str]
    """This is empty if the text was qtool's own."""
    sequences: int
    tokens: int
    report: Path | None = None
    warnings: list[str] = field(default_factory=list)

    def data(self) -> dict[str, Any]:
        """Return the results as `qtool compare --json` gives them."""
        return {
            "original": self.original.data(),
            "rows": [row.data() for row in self.rows],
            "texts": self.texts,
            "sequences": self.sequences,
            "tokens": self.tokens,
            "report": str(self.report.absolute()) if self.report else None,
        }
