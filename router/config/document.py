"""Reads YAML as text, lists and mappings, and remembers each key's line.

Scalars stay as they were typed, so a model called `1.10` or `no` keeps its name. The schema
gives each value its type.
"""

import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

Location = tuple[str | int, ...]

MAX_BYTES = 1 << 20
_MAX_VALUES, _MAX_DEPTH = 200_000, 16
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")


class ConfigError(Exception):
    """The file cannot be used. Each line of the text names a place and a cause."""


def read_source(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    if len(source) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than 1 MiB, the limit for a config file")
    return source


class Document:
    def __init__(self, path: Path, source: bytes) -> None:
        self._path = path
        self._lines: dict[Location, int] = {}
        self._values = 0
        try:
            root = YAML(typ="safe", pure=True).compose(source)
        except MarkedYAMLError as error:
            problem = str(error.problem).replace("character '\\t'", "a tab (indent with spaces)")
            if "\N{NO-BREAK SPACE}".encode() in source:
                problem += " (the file has a no-break space, which YAML does not read as a space)"
            place = f"{path}:{error.problem_mark.line + 1}"
            raise ConfigError(f"{place}: not valid YAML: {problem}") from None
        except (YAMLError, RecursionError) as error:
            reason = getattr(error, "reason", "nested too deeply")
            raise ConfigError(f"{path}: not valid YAML in UTF-8: {reason}") from None
        self.data = None if root is None else self._convert(root, ())

    def error(self, location: Location, message: str) -> ConfigError:
        """An error at the nearest line that `location` has."""
        while location and location not in self._lines:
            location = location[:-1]
        return ConfigError(f"{self._path}:{self._lines.get(location, 1)}: {message}")

    def __contains__(self, location: Location) -> bool:
        return location in self._lines

    def _convert(self, node: Any, location: Location) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or len(location) > _MAX_DEPTH:
            raise self.error(location[:2], "too many values, or an anchor that contains itself")
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[(*location, index)] = item.start_mark.line + 1
            return [self._convert(item, (*location, i)) for i, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            is_argument = location[2:3] == ("command",) and len(location) == 4
            if is_argument and [value.value for _, value in node.value] == [""]:
                return f"{{{node.value[0][0].value}}}"  # YAML reads an unquoted {port} as a mapping
            mapping = {}
            for key, value in self._pairs(node, location, depth=0):
                self._lines[(*location, key.value)] = key.start_mark.line + 1
                mapping[key.value] = self._convert(value, (*location, key.value))
            # `key:` with nothing after it is unset. An empty model stays, to be reported.
            return {k: v for k, v in mapping.items() if v is not None or location == ("models",)}
        if node.tag == "tag:yaml.org,2002:null":
            return None
        return _VARIABLE.sub(lambda match: self._expand(match, location), node.value)

    def _pairs(self, node: Any, location: Location, depth: int) -> list[tuple[Any, Any]]:
        """A mapping's keys and values, after those that `<<` merges in."""
        if not isinstance(node, MappingNode) or depth > 4:
            raise self.error(location, "<< takes mappings, merged at most four deep")
        merged: dict[str, tuple[Any, Any]] = {}
        own: dict[str, tuple[Any, Any]] = {}
        for key, value in node.value:
            place = f"{self._path}:{key.start_mark.line + 1}"
            if not isinstance(key, ScalarNode):
                raise ConfigError(f"{place}: a key must be plain text")
            if key.tag == "tag:yaml.org,2002:merge":
                for source in value.value[:16] if isinstance(value, SequenceNode) else [value]:
                    pairs = self._pairs(source, location, depth + 1)
                    merged = {pair[0].value: pair for pair in pairs} | merged
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise ConfigError(
                    f"{place}: duplicate key {key.value!r}; it is also on line {first}"
                )
            else:
                own[key.value] = (key, value)
        return list((merged | own).values())

    def _expand(self, match: re.Match[str], location: Location) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise self.error(location, f"the environment variable {match[2]} is not set")
        return os.environ[match[2]]
