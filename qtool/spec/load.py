"""From the argument of --quant to a spec: inline JSON, a file, stdin, a preset or a name."""

import sys
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.spec import names
from qtool.spec.fields import show
from qtool.spec.keys import AUTO
from qtool.spec.quantspec import QuantSpec, parse_spec
from qtool.spec.syntax import parse_relaxed
from qtool.system.input_limits import SPEC_BYTES
from qtool.system.text import decode_text, read_json, read_stream, read_text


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
    spec = parse_spec(_named(argument))
    return spec.model_copy(update={"is_q4_0": names.normalized(argument) == names.Q4_0})


def _named(argument: str) -> dict[str, Any]:
    """The spec that a preset or a short name stands for. A preset wins, unless `linear:` marks a key."""
    shipped = presets()
    is_key = argument.strip().lower().startswith("linear:")
    known = names.named_specs() if is_key else names.named_specs() | shipped
    if names.normalized(argument) in known:
        return known[names.normalized(argument)]
    if names.is_auto(argument):
        raise InputError(
            f"'{argument}' needs a budget. Write, for example, '{show({AUTO: {'bits': 4.25}})}'."
        )
    if alternative := names.unbuilt_alternative(argument):
        raise InputError(f"qtool cannot write {argument} yet. The nearest that it has is {alternative}.")
    offer = names.safe_suggestion(argument.removesuffix(".json").rpartition("/")[2], known)
    others = [name for name in known if name not in shipped]
    raise InputError(
        f"The spec '{argument}' is not JSON, a file or a preset.{offer} "
        f"The presets are: {', '.join(shipped)}. Other names are: {', '.join(others)}."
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
