"""Rendering and saving a page. Jinja escapes every value, since names and texts may hold markup."""

from pathlib import Path

import jinja2

import qtool
from qtool.system.output import staged

PAGE_BYTES = 1 << 20  # A page needs about this much disk.


def _number(value: object) -> object:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else value


def render(template: str, /, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    return environment.get_template(template).render(version=qtool.__version__, **values)


def write(path: Path, page: str, *, force: bool) -> None:
    with staged(path, folder=False, force=force) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
