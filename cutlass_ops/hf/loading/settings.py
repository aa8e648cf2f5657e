"""A checkpoint's `quantization_config`, whose writers differ in the names of its keys and the case of its values."""

from collections.abc import Collection, Mapping
from typing import Any

from cutlass_ops.ops.checks import either

_SPELLED = {"true": True, "false": False}


class Settings:
    def __init__(self, values: object, name: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{name} is {values!r}; it must be a mapping")
        self.name, self._values = name, {str(key).lower(): value for key, value in values.items()}

    def get(self, *keys: str) -> Any:
        """Returns the value of the first of these keys that has one, or None."""
        return next((self._values[key] for key in keys if self._values.get(key) is not None), None)

    def word(self, *keys: str, default: str | None = None, among: Collection[str] = ()) -> Any:
        value = self.get(*keys)
        value = default if value is None else str(getattr(value, "value", value)).strip().lower()
        if among and value not in among:
            self.refuse(keys, value, either([repr(each) for each in among]))
        return value

    def number(self, *keys: str, default: int | None = None, among: Collection[int] = ()) -> Any:
        value = self.get(*keys)
        if value is None:
            value = default
        elif (text := str(value).strip().removesuffix(".0")).removeprefix("-").isdecimal():
            value = int(text)
        else:
            self.refuse(keys, value, "an integer")
        if among and value not in among:
            self.refuse(keys, value, either(among))
        return value

    def flag(self, *keys: str, default: bool = False) -> bool:
        word = self.word(*keys, default=str(default).lower())
        if word not in (*_SPELLED, "0", "1"):
            self.refuse(keys, self.get(*keys), "true or false")
        return _SPELLED.get(word, word == "1")

    def refuse(self, keys: Collection[str], value: object, accepted: str) -> None:
        key = next((key for key in keys if key in self._values), next(iter(keys)))
        raise ValueError(f"{self.name}'s {key} is {'missing' if value is None else repr(value)}; it must be {accepted}")
