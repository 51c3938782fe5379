"""An evaluation or a comparison as one HTML page, which has no script and fetches nothing."""

from qtool.evaluate.report.page import Findings, write
from qtool.evaluate.report.samples import choose_prompts, sample

__all__ = ["Findings", "choose_prompts", "sample", "write"]
