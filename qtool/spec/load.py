"""From the argument of --quant to a spec: inline JSON, a file, stdin or a preset."""

import sys
from pathlib import Path
from typing import Any

from qtool.bounds import SPEC_BYTES
from qtool.errors import InputError, suggestion
from qtool.spec.fields import show
from qtool.spec.keys import ALIASES, AUTO, KEYS, KV_CACHE
from qtool.spec.quantspec import QuantSpec, parse_spec
from qtool.spec.syntax import parse_relaxed
from qtool.text import decode_text, read_json, read_stream, read_text


def presets() -> dict[str, dict[str, Any]]:
    """The shipped specs by name. They lie inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}


def load_spec(argument: str) -> QuantSpec:
    if argument == "-":
        data = read_stream(sys.stdin.buffer, "The spec on stdin", SPEC_BYTES)
        return _from_text(decode_text(data, "The spec on stdin"), "the spec on stdin")
    if path := _file(argument):
        return _from_text(read_text(path, SPEC_BYTES), str(path))
    if "{" in argument or "<" in argument:
        return _from_text(argument, "the spec")
    shipped = presets()
    if argument.lower() in shipped:
        return parse_spec(shipped[argument.lower()])
    if argument in {*KEYS, *ALIASES, AUTO, KV_CACHE}:
        whole = {ALIASES.get(argument, argument): {"bits": 4.25} if argument == AUTO else {}}
        raise InputError(f"'{argument}' is a key, not a whole spec. Write '{show(whole)}'.")
    raise InputError(
        f"The spec '{argument}' is not JSON, a file or a preset.{suggestion(Path(argument).stem, shipped)} "
        f"The presets are: {', '.join(shipped)}."
    )


def _file(argument: str) -> Path | None:
    """The file or pipe of that name. A folder, such as an earlier output called int4, hides no preset."""
    try:
        path = Path(argument).expanduser()
        return path if path.exists() and not path.is_dir() else None
    except (OSError, RuntimeError):  # inline JSON can be too long for a name; ~user can be unknown
        return None


def _from_text(text: str, source: str) -> QuantSpec:
    return parse_spec(parse_relaxed(text, source))
