"""Anthropic's request body, turned into a chat completion's."""

from typing import Annotated, Any, Literal

from pydantic import Field

from router.schemas.checking import Items, Strict


class _Text(Strict):
    type: Literal["text"]
    text: str

    def part(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class _Source(Strict):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class _Image(Strict):
    type: Literal["image"]
    source: _Source

    def part(self) -> dict[str, Any]:
        url = self.source.url if self.source.type == "url" else f"data:;base64,{self.source.data}"
        return {"type": "image_url", "image_url": url}


class _ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[_Text | _Image, Field(discriminator="type")]] = ""


class _Thinking(Strict):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[_Text | _Image | _ToolUse | _ToolResult | _Thinking, Field(discriminator="type")]


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]

    def as_chat(self) -> list[dict[str, Any]]:
        """Returns chat messages, in which each tool result is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, parts, calls, thinking = [], [], [], []
        for block in self.content:
            if isinstance(block, _ToolResult):
                content = _content(block.content)
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
                )
            elif isinstance(block, _ToolUse):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            elif isinstance(block, _Thinking):
                thinking.append(block.thinking)
            else:
                parts.append(block.part())
        own = {
            "role": self.role,
            "content": parts,
            "tool_calls": calls,
            "reasoning_content": "".join(thinking),
        }
        return [*results, own] if parts or calls or not results else results


class _Tool(Strict):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingMode(Strict):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _Output(Strict):
    format: _Format | None = None


class MessagesBody(Strict):
    unsupported = {"mcp_servers": ([],), "container": ()}

    model: str
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[_Text] = ""
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingMode | None = None
    output_config: _Output = _Output()

    def as_chat(self) -> dict[str, Any]:
        system = [{"role": "system", "content": _content(self.system)}] if self.system else []
        messages = [*system, *(each for message in self.messages for each in message.as_chat())]
        choice, form = self.tool_choice, self.output_config.format
        named = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k"}),
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            "tools": [
                {
                    "function": {
                        "name": t.name,
                        "description": t.description,
                        "parameters": t.input_schema,
                    }
                }
                for t in self.tools
            ],
            "tool_choice": named.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": self.thinking
            and {"enable_thinking": self.thinking.type != "disabled"},
            "response_format": form
            and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
        }


def _content(content: str | list[_Text] | list[_Text | _Image]) -> object:
    return content if isinstance(content, str) else [block.part() for block in content]
