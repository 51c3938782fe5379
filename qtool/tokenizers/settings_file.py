"""The forms that the fields of a tokenizer's JSON files may have, and the error for any other form."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from qtool.errors import InputError
from qtool.system.input_limits import VOCABULARY
from qtool.system.text import decode_json

ADDED_TOKENS_FILE = "added_tokens.json"

_KEY_ENDINGS = ("_token", "_token_id", "_tokens", "_template")
# For each type of pydantic's errors, these words say what the field should have been.
_EXPECTED = {
    "bool_type": "true or false",
    "string_type": "of type str",
    "int_type": "of type int",
    "int_parsing": "of type int",
    "dict_type": "of type dict",
    "model_type": "of type dict",
    "list_type": "of type list",
}


def _as_bool(value: Any) -> Any:
    return bool(value) if value in (None, 0, 1) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _without_absent_ids(ids: list[int | None]) -> list[int]:
    return [token_id for token_id in ids if token_id is not None and token_id >= 0]


def _as_named_templates(value: Any) -> Any:
    if not value:
        return []
    if isinstance(value, list):
        return value
    by_name = value if isinstance(value, dict) else {"default": value}
    return [{"name": name, "template": template or None} for name, template in by_name.items()]


Flag = Annotated[StrictBool, BeforeValidator(_as_bool)]
"""True or false, which some files spell as 1, and as 0 or null."""

TokenId = Annotated[StrictInt, Field(ge=0, lt=VOCABULARY)]

TokenIds = Annotated[
    list[Annotated[StrictInt, Field(lt=VOCABULARY)] | None],
    BeforeValidator(_as_list),
    AfterValidator(_without_absent_ids),
]
"""One id, or a list of them. Null and negative numbers stand for no id."""


class SavedToken(BaseModel):
    """An added token as transformers saves it: an object with its flags, or a special token's bare text."""

    model_config = ConfigDict(defer_build=True)

    content: StrictStr
    special: Flag = False
    lstrip: Flag = False
    rstrip: Flag = False
    single_word: Flag = False
    normalized: Flag = False

    @model_validator(mode="before")
    @classmethod
    def _from_bare_text(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"content": value, "special": True}


TokensById = dict[Annotated[int, Field(ge=0, lt=VOCABULARY)], SavedToken]
"""The field added_tokens_decoder, whose keys are ids that are written as strings."""


class NamedTemplate(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: StrictStr
    template: StrictStr | None


ChatTemplates = Annotated[list[NamedTemplate], BeforeValidator(_as_named_templates)]
"""A list of named templates, a mapping from names to templates, or one template, which is the default."""


class SettingsFile:
    """One of a tokenizer's JSON files. A file that is absent has no fields."""

    def __init__(self, files: Mapping[str, bytes], name: str) -> None:
        self.name = name
        self.values = decode_json(files[name], name) if name in files else {}
        if name != ADDED_TOKENS_FILE:  # That file's keys are tokens, and may be spelled in any way.
            self._check_letter_case()

    def _check_letter_case(self) -> None:
        for key in self.values:
            if key != key.lower() and key.lower().endswith(_KEY_ENDINGS):
                raise InputError(
                    f"{self.name} has {key}, which no loader would read. Spell it {key.lower()}."
                )

    def field(self, key: str, form: Any) -> Any:
        """Return a field, parsed as `form`. A field that is absent is parsed as null."""
        return self.parse({key: self.values.get(key)}, form)[key]

    def parse(self, fields: Mapping[str, Any], form: Any) -> dict[str, Any]:
        """Return some fields that were taken from this file, each parsed as `form`."""
        try:
            return TypeAdapter(dict[str, form]).validate_python(fields)
        except ValidationError as error:
            raise InputError(
                f"{self.name} has a malformed field: {_describe(error)}. Mend it, or download it again."
            ) from None


def _describe(error: ValidationError) -> str:
    fault = error.errors()[0]
    key = fault["loc"][0]
    if fault["type"] == "missing":
        return f"'{key}' lacks '{fault['loc'][-1]}'"
    if fault["type"] in ("greater_than_equal", "less_than"):
        return f"'{key}' has the id {fault['input']}"
    expected = _EXPECTED.get(fault["type"], "a value that it can have")
    return f"'{key}' holds {fault['input']!r:.60}, which is not {expected}"


def stop_ids_in(config: Mapping[str, Any]) -> list[int]:
    """Return the ids in the eos_token_id of a config whose tokenizer has been loaded, and so is valid."""
    return _without_absent_ids(_as_list(config.get("eos_token_id")))
