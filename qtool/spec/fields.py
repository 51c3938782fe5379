"""Reading one JSON object of a spec, with faults reported in the user's terms.

The description of each field completes the sentence "It must be ...".
"""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from qtool.errors import InputError, suggestion

_OTHER_SPELLINGS = {"group_size": "groupsize"}


def show(value: object) -> str:
    """Return a value as the user would have written it in JSON."""
    return json.dumps(value, ensure_ascii=False, default=str)


def unknown_key(name: str, where: str, valid: Iterable[str]) -> InputError:
    valid = list(valid)
    return InputError(
        f"Unknown key '{name}' in {where}.{suggestion(name, valid)} Valid keys: {', '.join(valid)}."
    )


def as_object(value: object, where: str, example: str = "{}") -> dict[str, Any]:
    """Check that a value is a JSON object, and return it with each key in its standard spelling."""
    if not isinstance(value, dict):
        raise InputError(f"Expected an object for {where}, not {show(value)}. Write, for example, {example}.")
    data: dict[str, Any] = {}
    for spelled, item in value.items():
        name = str(spelled).lower()
        name = _OTHER_SPELLINGS.get(name, name)
        if name in data:
            raise InputError(f"The key '{name}' is given twice in {where}, in two spellings. Keep one.")
        data[name] = item
    return data


class SpecObject(BaseModel):
    """One JSON object of a spec."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    @classmethod
    def parse(cls, value: object, where: str, example: str = "{}") -> Self:
        """Validate JSON data. A message calls its place `where`, and may offer `example`."""
        data = as_object(value, where, example)
        for name, item in data.items():
            if name not in cls.model_fields:
                raise unknown_key(name, where, cls.model_fields)
            is_choice = get_origin(cls.model_fields[name].annotation) is Literal
            if is_choice and isinstance(item, str):
                data[name] = item.lower()
        try:
            parsed = cls.model_validate(data)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            fault = f"cannot be {show(data[name])}" if name in data else "is missing"
            raise InputError(
                f"'{name}' in {where} {fault}. It must be {cls.model_fields[name].description}."
            ) from None
        for name, needed in parsed.without_effect().items():
            if name in data:
                raise InputError(f"'{name}' has no effect in {where}. Remove it, or add {needed}.")
        return parsed

    def without_effect(self) -> dict[str, str]:
        """Return the options that do nothing in this combination, each with the setting that it needs."""
        return {}

    def data(self, brief: bool = False) -> dict[str, Any]:
        """Return JSON data that `parse` reads, with the defaults filled in unless `brief`."""
        return self.model_dump(exclude_none=True, exclude_defaults=brief, exclude=set(self.without_effect()))
