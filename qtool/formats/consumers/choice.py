"""From the user's words to a consumer and a format."""

from pathlib import Path

from qtool.errors import InputError, option, suggestion
from qtool.formats.consumers.support import Consumer
from qtool.formats.consumers.table import CONSUMERS, NAMES
from qtool.formats.names import FILES, FORMATS

_ALIASES = {"trtllm": "tensorrt-llm", "textgenerationinference": "tgi", "mlxlm": "mlx"}


def _without_punctuation(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def consumer_named(name: str | None) -> Consumer | None:
    """Return the consumer of this name. Letter case and punctuation do not matter."""
    if name is None:
        return None
    spellings = {_without_punctuation(known): known for known in NAMES} | _ALIASES
    known = spellings.get(_without_punctuation(name))
    if known is None:
        raise InputError(
            f"The consumer '{name}' is unknown.{suggestion(name.lower(), CONSUMERS)} "
            f"Use one of: {', '.join(CONSUMERS)}."
        )
    return CONSUMERS[known]


def _named_format(given: str | None, path: Path | None) -> str | None:
    """Return the format that was given, or that the output's suffix names. The two must agree."""
    name = given.lower() if given else None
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
    """Return the format to write, from the one `given`, the output's name, the consumer and the ranks.

    `quantized` is false for an output whose weights are all floats, which a server takes as a plain folder.
    """
    named = _named_format(given, path)
    if consumer is None:
        if named is None and path and ranks == 1:
            raise InputError(
                f"The name {path} does not tell a format. "
                f"End it in .so, .pt2, .pte or .gguf, or pass {option('format')} or {option('consumer')}."
            )
        if named:
            return named
        return "so" if ranks == 1 else "compressed-tensors"
    if named is None:
        return "hf" if not quantized and "hf" in consumer.formats else next(iter(consumer.formats))
    if named not in consumer.formats:
        raise InputError(
            f"{consumer.title} does not load the {named} format. It loads: {', '.join(consumer.formats)}. "
            f"Name one of those, or leave the format to {option('consumer')}."
        )
    return named
