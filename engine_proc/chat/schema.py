"""Finds the types that a JSON Schema allows. It takes any JSON for a schema, and never raises."""

from functools import cached_property
from typing import Any

_MOST_PARTS, _LONGEST_REFERENCE = 64, 512  # a step looks up types, so that must be quick
TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Schema:
    def __init__(self, root: Any, alternatives: list[Any] | None = None) -> None:
        """Stands for `root`, or for a value inside it that may match any of `alternatives`."""
        self._root = root
        self._alternatives = [root] if alternatives is None else alternatives

    @cached_property
    def parts(self) -> list[dict[str, Any]]:
        """The alternatives, with all that they refer to or combine."""
        parts = self._alternatives[:_MOST_PARTS]
        for part in parts:
            if isinstance(part, dict) and len(parts) < _MOST_PARTS:
                parts.append(resolve(self._root, part.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    parts += _as_list(part.get(keyword))
        return [part for part in parts if isinstance(part, dict)]

    @cached_property
    def types(self) -> set[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for part in self.parts:
            stated = {name for name in _as_list(part.get("type")) if name in TYPE_OF.values()}
            values = [part["const"]] if "const" in part else _as_list(part.get("enum"))
            types |= stated or {TYPE_OF[type(value)] for value in values}
            if stated and part.get("nullable"):
                types.add("null")
        return types | {"integer"} if "number" in types else types

    def member(self, key: str) -> "Schema":
        found = []
        for part in self.parts:
            listed = part.get("properties")
            is_listed = isinstance(listed, dict) and key in listed
            found.append(part["properties"][key] if is_listed else part.get("additionalProperties"))
        return Schema(self._root, found)

    @cached_property
    def item(self) -> "Schema":
        return Schema(self._root, [part.get("items") for part in self.parts])


def resolve(root: Any, reference: Any) -> Any:
    """Follows a reference such as `#/$defs/Place`. Returns None if it leads nowhere."""
    if (
        not isinstance(reference, str)
        or reference[:1] != "#"
        or len(reference) > _LONGEST_REFERENCE
    ):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _as_list(value: Any) -> list[Any]:
    return value[:_MOST_PARTS] if isinstance(value, list) else [] if value is None else [value]
