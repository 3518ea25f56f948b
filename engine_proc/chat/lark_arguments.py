"""Turns a tool's JSON Schema into Lark rules for its arguments, in a family's own notation.

Every notation's reader also takes JSON, so whatever has no rule of its own here is left to
llguidance's `%json`.
"""

import json
from dataclasses import replace
from typing import Any

from engine_proc.chat.markup import JSON, WILDCARDS, Literals, Tags, escape, exact_pattern, fill
from engine_proc.chat.schema import Schema, resolve
from engine_proc.protocol import RequestError
from engine_proc.text.grammar import enforceable, json_options

ANY_TEXT = "(?s:.*)"
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
_KINDS = ("string", "object", "array", "number", "boolean", "null")
_KEYWORDS = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
    "string": {"type", "pattern", "minLength", "maxLength"},
}
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_PYTHON_STRING = r"/'(?:[^'\\\n]|\\[\\'\x22nrt])*'/"
_COMMA = "/, ?/"
_DEEPEST = 5  # deeper values are left to `%json`, because a schema may be recursive
_MOST_CHARACTERS, _STEP_CHARACTERS = 8 << 20, 128


def literal(marker: str, **values: str) -> str:
    """`values` fill placeholders, and are taken as they are even if they look like one."""
    wildcards = WILDCARDS | {name: escape(value) for name, value in values.items()}
    return f"/{exact_pattern(marker, wildcards)}/" if marker else ""


class Rules:
    """The named rules of one grammar. Equal ones share a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._spent = 0

    def spend(self, characters: int) -> None:
        """Bounds the work, because references let a small schema stand for a huge one."""
        self._spent += characters + _STEP_CHARACTERS
        if self._spent > _MOST_CHARACTERS:
            raise RequestError("The schemas in tools are too complex to enforce.", param="tools")

    def add(self, body: str, options: str = "") -> str:
        self.spend(len(body))
        if (name := self._names.get(options + body)) is None:
            name = self._names[options + body] = f"rule{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
        return name

    def lazy(self, terminal: str) -> str:
        return self.add(terminal, "[lazy]")


class ArgumentRules:
    def __init__(self, rules: Rules, schema: dict[str, Any] | None, strict: bool) -> None:
        """With no `schema`, any arguments are allowed."""
        self._rules = rules
        self._strict = strict
        self._root = {"type": "object", **((schema if strict else enforceable(schema)) or {})}
        if schema is not None and not {"allOf", "anyOf", "oneOf", "$ref"} & set(schema):
            self._root.setdefault("additionalProperties", False)

    def arguments(self, notation: Literals | Tags) -> str:
        if notation == JSON:
            return self._json(self._root)
        shapes = self._alternatives(self._root)
        if self._strict and not all(_has_only(shape, _KEYWORDS["object"]) for shape in shapes):
            raise RequestError(
                "For this model, a strict tool's parameters must be an object with only "
                "properties, required and additionalProperties. Simplify them, or drop strict.",
                param="tools",
            )
        return " | ".join(self._object(shape, notation, depth=0) for shape in shapes)

    def _object(self, schema: dict[str, Any], notation: Literals | Tags, depth: int) -> str:
        """The listed members come in order, and then any others that the schema allows."""
        rules, listed = self._rules, dict(schema.get("properties") or {})
        required, others = schema.get("required") or [], schema.get("additionalProperties", {})
        listed |= {key: others or {} for key in required if key not in listed}
        if isinstance(notation, Tags):
            opening, comma, closing = "", "", literal(notation.close)
        else:
            opening, closing = map(literal, notation.brackets)
            comma = _COMMA
            if notation.has_raw_strings:  # its template lists and writes them sorted
                listed = dict(sorted(listed.items(), key=lambda pair: pair[0].lower()))
        first = later = closing  # what may follow, if no member has been written and if one has
        if others is not False and (not listed or (others and not self._strict)):
            other = self._member(None, others, notation, depth)
            later = rules.add(f"({comma} {other})* {closing}")
            first = rules.add(f"{other} {later} | {closing}")
        for key, value in reversed(listed.items()):
            member = f"{self._member(key, value, notation, depth)} {later}"
            first = rules.add(member if key in required else f"{member} | {first}")
            later = rules.add(f"{comma} {member}" + ("" if key in required else f" | {later}"))
        return f"{opening} {first}"

    def _member(self, key: str | None, schema: Any, notation: Literals | Tags, depth: int) -> str:
        """With no `key`, any key is allowed."""
        named, choices = {} if key is None else {"key": key}, []
        for shape in self._typed_alternatives(schema):
            if isinstance(notation, Tags):
                value, kind = self._tagged(shape, notation, fill(notation.end, **named), depth + 1)
                choices.append(f"{literal(notation.opening(kind), **named)} {value}")
            else:
                value = self._value(shape, notation, depth + 1)
                choices.append(f"{literal(notation.key, **named)} {value}")
        return self._rules.add(" | ".join(choices))

    def _tagged(self, schema: dict[str, Any], tags: Tags, end: str, depth: int) -> tuple[str, str]:
        """Returns a value with its end tag, and the type that it is written as."""
        if text := self._raw_string(schema, end):
            return text, "string"
        kind = min(Schema(schema).types, default="object")
        if tags.item and depth <= _DEEPEST and _is_plain(schema, "object"):
            return self._object(schema, replace(tags, close=end), depth), kind
        if tags.item and depth <= _DEEPEST and _is_plain(schema, "array"):
            item = self._member(tags.item, schema.get("items"), tags, depth)
            return f"{_items(schema, item, '')} {literal(end)}", kind
        return f"({self._scalar_or_json(schema, is_python=True)}) {literal(end)}", kind

    def _value(self, schema: dict[str, Any], notation: Literals, depth: int) -> str:
        if not notation.has_raw_strings or depth > _DEEPEST:
            is_free_string = schema.get("type") == "string" and _has_only(schema, {"type"})
            quoted = f" | {_PYTHON_STRING}" if is_free_string and notation.is_python else ""
            return f"({self._scalar_or_json(schema, notation.is_python)}{quoted})"
        if text := self._raw_string(schema, notation.quote):
            return f"{literal(notation.quote)} {text}"
        if _is_plain(schema, "object"):
            return self._object(schema, notation, depth)
        if _is_plain(schema, "array"):
            item = self._any_of(schema.get("items"), notation, depth + 1)
            return f'"[" {_items(schema, item, _COMMA)} "]"'
        return self._json(schema)

    def _any_of(self, schema: Any, notation: Literals, depth: int) -> str:
        values = (self._value(shape, notation, depth) for shape in self._typed_alternatives(schema))
        return self._rules.add(" | ".join(values))

    def _raw_string(self, schema: dict[str, Any], end: str) -> str | None:
        """Returns a rule for an unescaped string and its end, if the schema is of that kind."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and all(isinstance(value, str) for value in values):
            return f"({' | '.join(f'/{escape(value)}{exact_pattern(end)}/' for value in values)})"
        if schema.get("type") != "string":
            return None
        if not _has_only(schema, _KEYWORDS["string"]) and (self._strict or "format" in schema):
            return None
        limits = []
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if source := schema.get("pattern"):
            limits.append(f"/{_whole_text(source)}/")
        if not limits:
            return self._rules.lazy(f"/{ANY_TEXT}{exact_pattern(end.strip())}/")
        limits.append(f"~/{ANY_TEXT}{exact_pattern(end.strip())}{ANY_TEXT}/")
        return self._rules.lazy(f"({' & '.join(limits)}) {literal(end)}")

    def _scalar_or_json(self, schema: dict[str, Any], is_python: bool) -> str:
        constants = (
            is_python
            and _has_only(schema, {"type"})
            and _PYTHON_CONSTANTS.get(schema.get("type", ""))
        )
        return f"{self._json(schema)} | {constants}" if constants else self._json(schema)

    def _json(self, schema: dict[str, Any]) -> str:
        text = json.dumps(schema)
        if '"$ref"' in text and schema is not self._root:
            # The part's references are into the whole schema, so that goes with it.
            whole = json.dumps(self._root).replace('"$ref": "#', '"$ref": "#/$defs/whole')
            part = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
            schema = part | {"$defs": {"whole": json.loads(whole)}}
        options = json_options(strict=self._strict, optional_spaces=True)
        return self._rules.add(f"%json {json.dumps(schema | options)}")

    def _typed_alternatives(self, schema: Any) -> list[dict[str, Any]]:
        anything = [{"type": kind} for kind in _KINDS]
        return [each for one in self._alternatives(schema) for each in ([one] if one else anything)]

    def _alternatives(self, schema: Any, depth: int = 0) -> list[dict[str, Any]]:
        """Splits a schema into ones of a single type, as far as that keeps its meaning."""
        schema = schema if isinstance(schema, dict) else {}
        self._rules.spend(len(schema))
        is_root = schema is self._root
        rest = {
            k: v
            for k, v in schema.items()
            if k not in _ANNOTATIONS and not (is_root and k == "type")
        }
        parts: list[Any] = []
        if set(rest) == {"$ref"} and (target := resolve(self._root, rest["$ref"])) is not None:
            parts = [target]
        elif set(rest) in ({"anyOf"}, {"oneOf"}):
            (parts,) = rest.values()
        elif isinstance(rest.get("type"), list) and not {"enum", "const"} & set(rest):
            parts = [rest | {"type": each} for each in rest["type"]]
        elif set(rest) <= {"type", "enum"} and len(Schema({"enum": rest.get("enum")}).types) > 1:
            parts = [{"const": each} for each in rest["enum"]]
        if not parts or depth > _DEEPEST:
            return [schema if is_root else rest]
        return [shape for part in parts for shape in self._alternatives(part, depth + 1)]


def _has_only(schema: dict[str, Any], keywords: set[str]) -> bool:
    return set(schema) <= keywords | _ANNOTATIONS


def _is_plain(schema: dict[str, Any], kind: str) -> bool:
    """Whether it is an object or a list with only the keywords that have rules here."""
    has_room = schema.get("maxItems") != 0
    return schema.get("type") == kind and has_room and _has_only(schema, _KEYWORDS[kind])


def _items(schema: dict[str, Any], item: str, comma: str) -> str:
    least, most = schema.get("minItems", 0), schema.get("maxItems")
    count = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
    items = item if most == 1 else f"{item} ({comma} {item}){count}"
    return f"({items})" if least else f"({items})?"


def _whole_text(source: str) -> str:
    """A schema's pattern matches anywhere unless it is anchored, but a lexeme matches whole."""
    start = "" if source.startswith("^") else ANY_TEXT
    end = "" if source.endswith("$") and not source.endswith("\\$") else ANY_TEXT
    inner = source.removeprefix("^")[: None if end else -1]
    escaped = inner.replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
    return f"{start}(?:{escaped}){end}"
