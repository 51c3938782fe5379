"""Bounds on what qtool parses. Each is far above anything real, and makes a hostile file fail quickly."""

from typing import Any

from qtool.errors import InputError

SPEC_BYTES = 1 << 20
OVERRIDES = 4096  # A spec may have this many overrides.
JSON_BYTES = 64 << 20  # This bounds a config, an index, a manifest, and a pickle without its tensors.
TOKENIZER_BYTES = 256 << 20  # This bounds each file of a tokenizer, and all that an artifact carries.
ROW_CHARACTERS = 1 << 25  # This bounds one row of a data set, which is parsed whole.
NESTING = 64  # Lists and objects may be nested this deep.

# These bound the sizes that a model's config may give.
LAYERS = 1024
WIDTH = 1 << 18
VOCABULARY = 1 << 22
POSITIONS = 1 << 27

TEMPLATE_CHARACTERS = 1 << 18
TEMPLATE_SECONDS = 3  # A chat template may take this much CPU time for one conversation.
PATTERN_SECONDS = 1  # A config's regular expression may take this long to match one name.


def too_large(name: object, most: int) -> InputError:
    """Return the error for a file that has more than `most` bytes."""
    return InputError(
        f"{name} is over {most >> 20} MiB, far more than such a file holds. Check that it is one."
    )


def check_nesting(value: Any, name: object) -> None:
    """Refuse parsed JSON that is nested too deep. It is walked a level at a time, without recursion."""
    level = [value]
    for _ in range(NESTING + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        if not next_level:
            return
        level = next_level
    raise too_deep(name)


def too_deep(name: object) -> InputError:
    return InputError(f"{name} is nested more than {NESTING} deep. Check that it is the right file.")


def matches(pattern: str, module: str) -> bool:
    """Match as re.match does, but with a time limit, since a config's pattern could backtrack for years."""
    import regex

    try:
        return bool(regex.match(pattern, module, timeout=PATTERN_SECONDS))
    except (regex.error, TimeoutError, RecursionError, OverflowError, MemoryError):
        raise InputError(
            f"The model's settings name modules by the broken pattern '{pattern}': it does not compile, "
            "or takes too long. Mend it, or download the model again."
        ) from None
