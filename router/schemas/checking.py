"""Checks a client's JSON against a schema, and names the field that is wrong."""

from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from engine_proc.protocol import RequestError

MAX_NESTING = 64
MAX_SCHEMA_BYTES = 128 << 10


class Strict(BaseModel):
    """Unknown fields are ignored, and a null is a field left out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that would change the result, each with the values at which it changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in cls.unsupported.keys() & fields:
            if fields[name] not in cls.unsupported[name]:
                raise RequestError(f"{name} is not supported.", param=name)
        return fields


Body = TypeVar("Body", bound=Strict)


def parse(schema: type[Body], fields: object) -> Body:
    """Raises `RequestError`."""
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    check_nesting(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest is the one that was meant.
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        same_field = [p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(same_field, key=lambda p: (len(p["loc"]), p["type"] == "too_long"))
        param = _field_path(problem["loc"], fields, missing=problem["type"] == "missing")
        message = problem["msg"].removeprefix("Value error, ")[:500]
        raise RequestError(f"{param}: {message}" if param else message, param=param) from None


def check_nesting(value: object) -> None:
    with suppress(TypeError):  # most bodies have too few brackets to need a closer look
        text = orjson.dumps(value)
        if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
            return
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        # A long list of token ids is passed over without a loop in Python.
        level = [n for n in level if type(n) is dict or not {dict, list}.isdisjoint(map(type, n))]
        items = (v for node in level for v in (node.values() if type(node) is dict else node))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return
    raise RequestError(f"The body is nested more than {MAX_NESTING} levels deep.")


def check_schema_size(schema: object, param: str) -> None:
    if len(orjson.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise RequestError(f"{param} is larger than {MAX_SCHEMA_BYTES >> 10} KiB.", param=param)


def _field_path(location: tuple[str | int, ...], node: Any, *, missing: bool) -> str | None:
    """`location` without the names that pydantic gives to a union's alternatives."""
    path = []
    part: Any
    for part in location[: -1 if missing else None]:
        if part in node if type(node) is dict else type(node) is list and type(part) is int:
            path.append(part)
            node = node[part]
    return ".".join(str(part)[:64] for part in (*path, *location[-1:] * missing)) or None
