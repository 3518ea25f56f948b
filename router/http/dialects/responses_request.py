"""The request body of OpenAI's Responses API, turned into a chat completion's."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from engine_proc.protocol import RequestError
from router.http.dialects.responses_tools import CUSTOM_ARGUMENT, Offered, Tool, flat_name, offered
from router.schemas.checking import Items, Strict


class _Text(Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Refusal(Strict):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Image(Strict):
    type: Literal["input_image"]
    image_url: str


_Content = str | Items[Annotated[_Text | _Refusal | _Image, Field(discriminator="type")]]


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Call(Strict):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class _CustomCall(Strict):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {CUSTOM_ARGUMENT: self.input}


class _CallOutput(Strict):
    call_id: str
    output: _Content


class _Reasoning(Strict):
    content: Items[_Text] = []
    summary: Items[_Text] = []


class _MoreTools(Strict):
    tools: Items[Tool] = []


class _Hosted(Strict):
    """The call of a tool that is left out, or its result."""


class Reference(Strict):
    id: str


_SAME_AS = {
    "custom_tool_call_output": "function_call_output",
    "tool_search_output": "additional_tools",
    **dict.fromkeys(
        (
            *("web_search_call", "file_search_call", "tool_search_call", "code_interpreter_call"),
            *("image_generation_call", "mcp_call", "mcp_list_tools"),
        ),
        "hosted",
    ),
}


def _item_type(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    kind = str(
        item.get("type") or ("item_reference" if set(item) - {"type"} == {"id"} else "message")
    )
    return _SAME_AS.get(kind, kind)


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CustomCall, Tag("custom_tool_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_MoreTools, Tag("additional_tools")]
    | Annotated[_Hosted, Tag("hosted")]
    | Annotated[Reference, Tag("item_reference")],
    Discriminator(_item_type),
]


class _NamedTool(Strict):
    type: str
    name: str = ""
    namespace: str | None = None

    def as_chat(self) -> dict[str, Any]:
        return {"function": {"name": flat_name(self.namespace, self.name)}}


class _ToolChoice(_NamedTool):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_NamedTool] = []

    def as_chat(self) -> dict[str, Any]:
        if self.type == "allowed_tools":
            tools = [tool.as_chat() for tool in self.tools if tool.name]
            return {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}
        if self.type not in ("function", "custom"):
            message = f"tool_choice asks for {self.type[:64]!r}, but hosted tools are left out."
            raise RequestError(message, param="tool_choice")
        return super().as_chat()


class _TextOptions(Strict):
    format: dict[str, Any] = {"type": "text"}
    verbosity: str | None = None


class _ReasoningOptions(Strict):
    effort: str | None = None


class History(Strict):
    """All the items of a conversation, with each reference replaced by its item."""

    input: Items[_Item]


class ResponsesBody(Strict):
    unsupported = {
        **dict.fromkeys(("conversation", "prompt"), ()),
        "previous_input_messages": ([],),
        "background": (False,),
        "top_logprobs": (0,),
    }

    model: str
    input: str | Items[_Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    include: Items[str] = []
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            raise ValueError("logprobs are not supported here. Use /v1/chat/completions")
        return names

    def offered_tools(self, history: History) -> dict[str, Offered]:
        added = (t for item in history.input if isinstance(item, _MoreTools) for t in item.tools)
        return offered([*self.tools, *added])

    def as_chat(self, history: History, tools: dict[str, Offered]) -> dict[str, Any]:
        if not history.input and "input" not in self.model_fields_set:
            raise RequestError("input: Field required", param="input")
        choice, form = self.tool_choice, self.text.format
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            **self.model_dump(include={"model", "temperature", "top_p", "parallel_tool_calls"}),
            "messages": system + _messages(history),
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool.function} for tool in tools.values()],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
            "response_format": {"type": form.get("type"), "json_schema": form},
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
        }


def _messages(history: History) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []

    def assistant() -> dict[str, Any]:
        """Returns the message that gathers all the items of the assistant's turn."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning": ""})
        return messages[-1]

    for item in history.input:
        if isinstance(item, _CallOutput):
            content = _parts(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, _Call | _CustomCall):
            function = {"name": flat_name(item.namespace, item.name), "arguments": item.arguments}
            assistant()["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, _Reasoning):
            assistant()["reasoning"] += "".join(part.text for part in item.content or item.summary)
        elif isinstance(item, _Message) and item.role == "assistant":
            assistant()["content"] += _parts(item.content)
        elif isinstance(item, _Message):
            messages.append({"role": item.role, "content": _parts(item.content)})
    return messages


def _parts(content: _Content) -> list[dict[str, str]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image_url", "image_url": part.image_url}
        if isinstance(part, _Image)
        else {"type": "text", "text": part.text}
        for part in content
    ]
