"""Loading the spec that a user names: stdin, a file, inline JSON, a preset or a short name."""

import sys
from pathlib import Path
from typing import Any

from qtool.errors import InputError, option
from qtool.spec import names
from qtool.spec.fields import show
from qtool.spec.keys import AUTO
from qtool.spec.quantspec import QuantSpec, parse_spec
from qtool.spec.syntax import parse_relaxed
from qtool.system.input_limits import SPEC_BYTES
from qtool.system.text import decode_text, read_json, read_stream, read_text


def presets() -> dict[str, dict[str, Any]]:
    """Return the shipped specs by name. A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}


def load_spec(argument: str, size: int | str | None = None) -> QuantSpec:
    """With a `size`, linear:auto chooses what the spec leaves open."""
    if argument == "-":
        data = read_stream(sys.stdin.buffer, "The spec on stdin", SPEC_BYTES)
        return parse_spec(parse_relaxed(decode_text(data, "The spec on stdin"), "the spec on stdin"), size)
    path = _existing_file(argument)
    if path is not None:
        return parse_spec(parse_relaxed(read_text(path, SPEC_BYTES), str(path)), size)
    if "{" in argument or "<" in argument:
        return parse_spec(parse_relaxed(argument, "the spec"), size)
    if names.is_auto(argument) and size is not None:
        return parse_spec({}, size)
    spec = parse_spec(_named_spec(argument), size)
    return spec.model_copy(update={"name": names.llama_cpp_name(argument)})


def _named_spec(argument: str) -> dict[str, Any]:
    """Return what a preset or a short name stands for. `linear:` marks a key, which then wins."""
    shipped = presets()
    is_key = argument.strip().lower().startswith("linear:")
    known = names.key_specs() if is_key else names.named_specs() | shipped
    if names.normalized(argument) in known:
        return known[names.normalized(argument)]
    if names.is_auto(argument):
        raise InputError(
            f"'{argument}' needs a budget. Write, for example, '{show({AUTO: {'bits': 4.25}})}', "
            f"or pass {option('size')}."
        )
    stem = argument.removesuffix(".json").rpartition("/")[2]
    did_you_mean = names.safe_suggestion(stem, known)
    others = [names.llama_cpp_name(name) or name for name in known if name not in shipped]
    raise InputError(
        f"The spec '{argument}' is not JSON, a file or a preset.{did_you_mean} "
        f"The presets are: {', '.join(shipped)}. Other names are: {', '.join(others)}."
    )


def _existing_file(argument: str) -> Path | None:
    """Return the file or pipe of that name. A folder, such as an output called int4, hides no preset."""
    try:
        path = Path(argument).expanduser()
        return path if path.exists() and not path.is_dir() else None
    except (OSError, RuntimeError):  # Inline JSON can be too long for a name, and ~user can be unknown.
        return None
