"""The tools of the Responses API, as the plain functions that a chat template can list."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from router.schemas.checking import Items, Strict
from router.schemas.messages import Function

CUSTOM_ARGUMENT = "input"
"""A custom tool takes free text, which a model writes as the one argument of a function."""


class _Function(Function):
    def function(self) -> dict[str, Any]:
        return self.model_dump() | {"strict": self.strict}


class _Format(Strict):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Custom(Strict):
    name: str
    description: str = ""
    format: _Format = _Format()

    def function(self) -> dict[str, Any]:
        syntax, definition = self.format.syntax, self.format.definition
        text: dict[str, str] = {"type": "string", "description": "The whole input, as plain text."}
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif syntax == "lark":
            text["description"] += f" It must follow this Lark grammar:\n{definition}"
        return {
            "name": self.name,
            "description": self.description,
            "parameters": {
                "type": "object",
                "properties": {CUSTOM_ARGUMENT: text},
                "required": [CUSTOM_ARGUMENT],
            },
            "strict": syntax == "regex",
        }


class _Namespace(Strict):
    name: str
    description: str = ""
    tools: "Items[Tool]"


class _Hosted(Strict):
    """A tool that OpenAI runs, or defines for its own models. The model is not shown it."""

    type: str


def _kind(tool: Any) -> str:
    stated = tool.get("type") if isinstance(tool, dict) else None
    return stated if stated in ("function", "custom", "namespace") else "hosted"


Tool = Annotated[
    Annotated[_Function, Tag("function")]
    | Annotated[_Custom, Tag("custom")]
    | Annotated[_Namespace, Tag("namespace")]
    | Annotated[_Hosted, Tag("hosted")],
    Discriminator(_kind),
]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it, and as the model is shown it."""

    namespace: str | None
    name: str
    is_custom: bool
    function: dict[str, Any]


def offered(tools: Iterable[Tool], within: _Namespace | None = None) -> dict[str, Offered]:
    """Returns the tools by the names that the model is shown."""
    found: dict[str, Offered] = {}
    for tool in tools:
        if isinstance(tool, _Namespace):
            found |= offered(tool.tools, tool)
        elif not isinstance(tool, _Hosted):
            function, namespace = tool.function(), within.name if within else None
            function["name"] = name = flat_name(namespace, tool.name)
            if within and within.description and not found:  # it is said once, with the first tool
                function["description"] = f"{within.description}\n\n{tool.description}".strip()
            found[name] = Offered(namespace, tool.name, isinstance(tool, _Custom), function)
    return found


def aliases(tools: dict[str, Offered]) -> dict[str, str]:
    """Maps other spellings to tools, because models often write `namespace.name` or just `name`."""
    uses = Counter(tool.name for tool in tools.values())
    inside = {name: tool for name, tool in tools.items() if tool.namespace}
    dotted = {f"{tool.namespace}.{tool.name}": name for name, tool in inside.items()}
    return dotted | {tool.name: name for name, tool in inside.items() if uses[tool.name] == 1}
