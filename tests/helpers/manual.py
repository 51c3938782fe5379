"""The manual's pages, and the commands on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def commands(text):
    lines = re.findall(r"(?m)^ {4}(qtool .*)", re.sub(r"(?s)```.*?```", "", text))
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
    return re.findall(r"(?m)^((?:qtool|unzip|objcopy) .*)", blocks) + lines
