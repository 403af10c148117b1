"""Typed access to metadata that somebody else wrote."""

from typing import Any

from kvserve.model.description import NotUnderstood

_LARGEST = 2**31


class Metadata(dict[str, Any]):
    def optional(self, *keys: str) -> int | None:
        """The first of the keys that holds a positive whole number."""
        for key in keys:
            value = self.get(key)
            if isinstance(value, int | float) and 0 < value < _LARGEST and value == int(value):
                return int(value)
        return None

    def number(self, *keys: str) -> int:
        value = self.optional(*keys)
        if value is None:
            raise NotUnderstood(f"its metadata has no usable {keys[0]}")
        return value

    def section(self, *keys: str) -> "Metadata":
        return Metadata(next((self[key] for key in keys if isinstance(self.get(key), dict)), {}))

    def text(self, *keys: str) -> str | None:
        return next((self[key] for key in keys if isinstance(self.get(key), str) and self[key]), None)

    def items_of(self, key: str) -> list[Any]:
        return self[key] if isinstance(self.get(key), list) else []

    def per_layer(self, key: str, count: int) -> list[Any] | None:
        values = self.get(key)
        if not isinstance(values, list) or not values:
            return None
        if len(values) < count:
            raise NotUnderstood(f"its {key} lists {len(values)} of {count} layers")
        return values[:count]
