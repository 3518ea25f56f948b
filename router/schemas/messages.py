"""Chat messages and tools as OpenAI's clients send them, and as chat templates take them."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import Field, model_validator

from router.schemas.checking import Items, Strict
from router.schemas.shape import Shape


class TextPart(Strict):
    type: Literal["text"]
    text: str


class RefusalPart(Strict):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Strict):
    url: str


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class Call(Strict):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def for_template(self, shape: Shape) -> dict[str, Any]:
        """`shape` counts the JSON that is parsed here, which the body held only as strings."""
        arguments = self.arguments or {}
        if isinstance(arguments, str):
            shape.feed_whole(arguments.encode())
            with suppress(orjson.JSONDecodeError):
                arguments = orjson.loads(arguments)
        return {"name": self.name, "arguments": arguments}


class PastCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Message(Strict):
    unsupported = dict.fromkeys(("audio", "function_call"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    tool_calls: Items[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, if it is text; some clients put an object of their own here
    refusal: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.image_urls() and self.role not in ("user", "tool"):
            raise ValueError(f"a {self.role} message cannot hold an image")
        return self

    def image_urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.url for part in parts if isinstance(part, ImagePart)]

    def for_template(self, arguments: Shape) -> dict[str, Any]:
        content: Any = self.content or self.refusal
        if self.image_urls():
            content = [
                {"type": "image"}
                if isinstance(part, ImagePart)
                else {"type": "text", "text": part.text}
                for part in content
            ]
        elif isinstance(content, list):
            content = "\n".join(part.text for part in content)
        calls = [
            {"id": call.id, "type": "function", "function": call.function.for_template(arguments)}
            for call in self.tool_calls
        ]
        optional = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content
            or (isinstance(self.reasoning, str) and self.reasoning),
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


class Function(Strict):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(default=False, exclude=True)


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class _Allowed(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed
