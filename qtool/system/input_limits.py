"""Bounds on what qtool parses. Each is far above anything real, and makes a hostile file fail quickly."""

from typing import Any

from qtool.errors import InputError

SPEC_BYTES = 1 << 20
OVERRIDES = 4096
JSON_BYTES = 64 << 20  # a config, an index, a manifest, or a pickle less its tensors
TOKENIZER_BYTES = 256 << 20  # each of its files; and all that an artifact carries
ROW_CHARACTERS = 1 << 25  # a JSON row is parsed whole
NESTING = 64
LAYERS = 1024
WIDTH = 1 << 18
VOCABULARY = 1 << 22
POSITIONS = 1 << 27
TEMPLATE_CHARACTERS = 1 << 18
TEMPLATE_SECONDS = 3  # of CPU time, for one conversation
PATTERN_SECONDS = 1


def too_large(name: object, most: int) -> InputError:
    return InputError(
        f"{name} is over {most >> 20} MiB, far more than such a file holds. Check that it is one."
    )


def check_nesting(value: Any, name: object) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = (each for each in level if isinstance(each, dict | list))
        if not (
            level := [x for each in containers for x in (each.values() if isinstance(each, dict) else each)]
        ):
            return
    raise too_deep(name)


def too_deep(name: object) -> InputError:
    return InputError(f"{name} is nested more than {NESTING} deep. Check that it is the right file.")


def matches(pattern: str, module: str) -> bool:
    """re.match, for a pattern from a config, which could backtrack for years."""
    import regex

    try:
        return bool(regex.match(pattern, module, timeout=PATTERN_SECONDS))
    except (regex.error, TimeoutError, RecursionError, OverflowError, MemoryError):
        raise InputError(
            f"The model's settings name modules by the broken pattern '{pattern}': it does not compile, "
            "or takes too long. Mend it, or download the model again."
        ) from None
