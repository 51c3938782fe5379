"""The manual's pages, and the commands, sections and tables on them."""

import re

from tests.helpers.paths import ROOT

PATHS = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
PAGES = {name: path.read_text(encoding="utf-8") for name, path in PATHS.items()}


def blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def commands(text):
    """The lines that run qtool, or that unpack one of its outputs."""
    return re.findall(r"(?m)^((?:qtool|unzip|objcopy) .*)", "".join(blocks(text, "sh")))


def section(page, heading):
    """The text from a subheading to the next one. A single # may start a comment in a block of code."""
    return re.search(rf"(?ms)^##+ {re.escape(heading)}\n(.*?)(?=^##+ |\Z)", PAGES[page])[1]


def table(text):
    """The first table in a text, which has two columns, as a dict without its titles."""
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()[2:]
    return dict(line.strip("| ").split(" | ") for line in lines)


def code_spans(text):
    """All that stands between single backticks."""
    return re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text))
