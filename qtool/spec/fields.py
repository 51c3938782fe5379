"""Fields: a JSON object of options. A field's description completes the sentence "It must be ..."."""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from qtool.errors import InputError, suggestion

_SPELLINGS = {"group_size": "groupsize"}


def show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def unknown_key(name: str, where: str, valid: Iterable[str]) -> InputError:
    valid = list(valid)
    return InputError(
        f"Unknown key '{name}' in {where}.{suggestion(name, valid)} Valid keys: {', '.join(valid)}."
    )


def as_object(value: object, where: str, example: str = "{}") -> dict[str, Any]:
    """With each key in its one spelling."""
    if not isinstance(value, dict):
        raise InputError(f"Expected an object for {where}, not {show(value)}. Write, for example, {example}.")
    data: dict[str, Any] = {}
    for spelled, item in value.items():
        name = str(spelled).lower()
        if (name := _SPELLINGS.get(name, name)) in data:
            raise InputError(f"The key '{name}' is given twice in {where}, in two spellings. Keep one.")
        data[name] = item
    return data


class Fields(BaseModel):
    """A JSON object whose faults are reported in the user's terms."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, defer_build=True)

    @classmethod
    def parse(cls, value: object, where: str, example: str = "{}") -> Self:
        data = as_object(value, where, example)
        for name, item in data.items():
            if name not in cls.model_fields:
                raise unknown_key(name, where, cls.model_fields)
            if isinstance(item, str) and get_origin(cls.model_fields[name].annotation) is Literal:
                data[name] = item.lower()
        try:
            fields = cls.model_validate(data)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            fault = f"cannot be {show(data[name])}" if name in data else "is missing"
            raise InputError(
                f"'{name}' in {where} {fault}. It must be {cls.model_fields[name].description}."
            ) from None
        for name, needed in fields.idle().items():
            if name in data:
                raise InputError(f"'{name}' has no effect in {where}. Remove it, or add {needed}.")
        return fields

    def idle(self) -> dict[str, str]:
        """The options that do nothing in this combination, each with the setting that it needs."""
        return {}

    def data(self, brief: bool = False) -> dict[str, Any]:
        """JSON data that `parse` reads, with the defaults filled in unless `brief`."""
        return self.model_dump(exclude_none=True, exclude_defaults=brief, exclude=set(self.idle()))
