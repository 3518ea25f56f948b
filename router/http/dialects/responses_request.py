"""The request body of OpenAI's Responses API, turned into a chat completion's."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from router.schemas.checking import Items, Strict
from router.schemas.messages import Function


class _Text(Strict):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class _Image(Strict):
    type: Literal["input_image"]
    image_url: str


_Content = str | Items[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(Strict):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Strict):
    call_id: str
    output: _Content


class _Reasoning(Strict):
    content: Items[_Text] = []


def _item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(_item_type),
]


class _Tool(Function):
    type: Literal["function"]


class _NamedTool(Strict):
    type: Literal["function"]
    name: str


class _TextOptions(Strict):
    format: dict[str, Any] = {"type": "text"}


class _ReasoningOptions(Strict):
    effort: str | None = None


class ResponsesBody(Strict):
    unsupported = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    model: str
    input: str | Items[_Item]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Items[_Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}

    def as_chat(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.text.format
        return {
            **self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls"}),
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"function": {"name": choice.name}},
            "response_format": {"type": form.get("type"), "json_schema": form},
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def assistant() -> dict[str, Any]:
            """Returns the message that gathers all the items of the assistant's turn."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            return messages[-1]

        for item in self.input:
            if isinstance(item, _CallOutput):
                content = _parts(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            elif isinstance(item, _Call):
                function = {"name": item.name, "arguments": item.arguments}
                assistant()["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, _Reasoning):
                assistant()["reasoning_content"] = "".join(part.text for part in item.content)
            elif item.role == "assistant":
                assistant()["content"] += _parts(item.content)
            else:
                messages.append({"role": item.role, "content": _parts(item.content)})
        return messages


def _parts(content: _Content) -> list[dict[str, str]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _Text)
        else {"type": "image_url", "image_url": part.image_url}
        for part in content
    ]
