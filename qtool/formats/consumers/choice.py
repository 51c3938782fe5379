"""From the user's words to a consumer and a format."""

from pathlib import Path

from qtool.errors import InputError, suggestion
from qtool.formats.consumers.support import Consumer
from qtool.formats.consumers.table import CONSUMERS, NAMES, UNWRITTEN
from qtool.formats.names import FILES, FORMATS

_ALIASES = {"trtllm": "tensorrt-llm", "textgenerationinference": "tgi", "mlxlm": "mlx"}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _not_written(name: str) -> InputError:
    return InputError(
        f"qtool does not write {UNWRITTEN[name]}'s format yet. On a Mac, use --for llama.cpp or --for ollama."
    )


def consumer_named(name: str | None) -> Consumer | None:
    """The consumer that --for names. Letter case and punctuation do not matter."""
    if name is None:
        return None
    spellings = {_letters(known): known for known in NAMES} | _ALIASES
    known = spellings.get(_letters(name))
    if known is None:
        raise InputError(
            f"The consumer '{name}' is unknown.{suggestion(name.lower(), CONSUMERS)} "
            f"Use one of: {', '.join(CONSUMERS)}."
        )
    if known in UNWRITTEN:
        raise _not_written(known)
    return CONSUMERS[known]


def _named_format(given: str | None, path: Path | None) -> str | None:
    """The format that --format or the output's suffix names. The two must agree."""
    name = given.lower() if given else None
    if name in UNWRITTEN:
        raise _not_written(name)
    if name and name not in FORMATS:
        raise InputError(
            f"The format '{name}' is unknown.{suggestion(name, FORMATS)} Use one of: {', '.join(FORMATS)}."
        )
    suffix = path.suffix[1:].lower() if path else None
    if suffix not in FILES:
        return name
    if name and name != suffix:
        raise InputError(
            f"The name {path} and the request for {given} give different formats. Make them agree."
        )
    return suffix


def choose_format(
    given: str | None,
    path: Path | None,
    *,
    consumer: Consumer | None = None,
    ranks: int = 1,
    quantized: bool = True,
) -> str:
    """The format to write, from --format, the output's name, --for and --tensor-parallel.

    `quantized` is false for an output whose weights are all floats, which a server takes as a plain folder.
    """
    named = _named_format(given, path)
    if consumer is None:
        if named is None and path and ranks == 1:
            raise InputError(
                f"The name {path} does not tell a format. "
                "End it in .so, .pt2, .pte or .gguf, or pass --format or --for."
            )
        return named or ("so" if ranks == 1 else "compressed-tensors")
    if named is None:
        return "hf" if not quantized and "hf" in consumer.formats else next(iter(consumer.formats))
    if named not in consumer.formats:
        raise InputError(
            f"{consumer.title} does not load the {named} format. It loads: {', '.join(consumer.formats)}. "
            "Name one of those, or leave the format to --for."
        )
    return named
