"""Reading config.json one setting at a time, since a setting's default often depends on earlier ones."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from qtool.errors import InputError
from qtool.system import input_limits

REQUIRED: Any = object()
PositiveNumber = Annotated[float, Field(ge=1e-20, le=1e20, allow_inf_nan=False)]

# A setting in another letter case would be passed over, and its default would give another model.
_SETTING = re.compile(
    r"(model|rope|layer)_types?|type|(num|rope|rms|head|hidden|vocab|tie|use|max|original|no|beta)_\w+"
    r"|\w+_(size|bias|window|pattern|factor|multiplier|scalar|scaling|softcapping|config)|factor"
)


class UnsupportedSettingError(InputError):
    """config.json has a setting that qtool's own decoder lacks, and that transformers may have."""

    def __init__(self, setting: str, remedy: str) -> None:
        super().__init__(f"config.json asks for {setting}, which qtool's own decoder lacks. {remedy}")
        self.setting = setting


class ConfigReader:
    """Checked access to one JSON object of config.json. A null setting counts as an absent one."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        for key in values:
            if key != key.lower() and _SETTING.fullmatch(key.lower()):
                raise InputError(
                    f"config.json has {key}, which no loader would read. Spell it {key.lower()}."
                )

    def with_defaults(self, **defaults: Any) -> "ConfigReader":
        return ConfigReader({**defaults, **self.values})

    def with_values(self, **values: Any) -> "ConfigReader":
        return ConfigReader({**self.values, **values})

    def get(self, key: str, annotation: Any, *, wanted: str, default: Any = REQUIRED) -> Any:
        """Return a setting of the type `annotation`, which `wanted` describes to the user."""
        value = self.values.get(key)
        if value is None:
            if default is REQUIRED:
                raise InputError(f"{key} in config.json is missing. Set it to {wanted}.")
            return default
        try:
            TypeAdapter(annotation).validate_python(value, strict=True)
        except ValidationError:
            raise InputError(f"{key} in config.json is {value!r}. Set it to {wanted}.") from None
        return value

    def count(
        self, key: str, default: Any = REQUIRED, *, least: int = 1, most: int = input_limits.POSITIONS
    ) -> int:
        wanted = f"a whole number from {least} to {most:,}"
        return self.get(key, Annotated[int, Field(ge=least, le=most)], wanted=wanted, default=default)

    def number(self, key: str, default: Any = REQUIRED) -> float:
        return self.get(key, PositiveNumber, wanted="a positive number, from 1e-20 to 1e20", default=default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, wanted="true or false", default=default)

    def section(self, key: str) -> "ConfigReader":
        """Return a reader of the object under `key`, which may be absent."""
        return ConfigReader(self.get(key, dict, wanted="an object", default={}))

    def require_activation(self, key: str, *names: str) -> None:
        """Refuse an activation that has none of these names."""
        name = self.get(key, str, wanted=f"an activation, such as {names[0]}", default=names[0])
        if name not in names:
            raise UnsupportedSettingError(f"the {key} {name!r}", f"Use a model with {names[0]}.")

    def refuse(self, *keys: str) -> None:
        """Refuse settings that would change the result, and that qtool does not implement."""
        for key in keys:
            if self.values.get(key):
                raise InputError(f"config.json sets {key}, which qtool cannot run. Use another model.")
