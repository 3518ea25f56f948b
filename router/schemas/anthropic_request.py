"""Anthropic's request body, turned into a chat completion's."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, model_validator

from engine_proc.protocol import RequestError
from router.schemas.anthropic_blocks import (
    Block,
    Thinking,
    ToolChange,
    ToolResult,
    ToolUse,
    parts_of,
)
from router.schemas.checking import Items, Strict, parse

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
"""Anthropic's `stop_reason` for each of OpenAI's finish reasons."""


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def as_chat(self) -> list[dict[str, Any]]:
        """Returns chat messages, in which each tool result is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": parts_of(self.content)}]
        results, parts, calls, thinking = [], [], [], []
        for block in self.content:
            if isinstance(block, ToolResult):
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.parts()}
                )
            elif isinstance(block, ToolUse):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            elif isinstance(block, Thinking):
                thinking.append(block.thinking)
            else:
                parts += block.parts()
        own = {
            "role": self.role,
            "content": parts,
            "tool_calls": calls,
            "reasoning_content": "".join(thinking),
        }
        return [*results, own] if parts or calls or not results else results


class _Tool(Strict):
    """Any other type than `custom` is one of Anthropic's own, of which a model knows nothing."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> "_Tool":
        if self.type == "custom" and self.input_schema is None:
            raise ValueError("a tool needs an input_schema")
        return self

    def as_chat(self) -> dict[str, Any]:
        examples = [f"Example: {orjson.dumps(each).decode()}" for each in self.input_examples]
        fields = {"name": self.name, "parameters": self.input_schema, "strict": self.strict}
        return {"function": fields | {"description": "\n".join([self.description, *examples])}}


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingMode(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Format(Strict):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _Output(Strict):
    format: _Format | None = None
    effort: str | None = None


class MessagesBody(Strict):
    unsupported = {"mcp_servers": ([],), **dict.fromkeys(("container", "compaction", "thread"), ())}

    model: str
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: str | Items[Block] = ""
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
    output_format: _Format | None = None  # the older name of `output_config.format`

    def as_chat(self) -> dict[str, Any]:
        sent = [_Message.model_construct(role="system", content=self.system), *self.messages]
        messages = [each for message in sent for each in message.as_chat()]
        messages = [each for each in messages if each["content"] or each["role"] != "system"]
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        named = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k"}),
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant",
            "stop": self.stop_sequences or None,
            "tools": self._tools(),
            "tool_choice": named.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": self._template_options(),
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
            "response_format": form
            and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
        }

    def _tools(self) -> list[dict[str, Any]]:
        """Leaves out Anthropic's own tools, unless the request would be pointless without them."""
        if self.tools and not any(tool.type == "custom" for tool in self.tools):
            kind = self.tools[0].type[:64]
            message = f"The tool type {kind!r} is not supported. Give a tool an input_schema."
            raise RequestError(message, param="tools")
        tools = {tool.name: tool for tool in self.tools}
        blocks = (
            b for each in self.messages if isinstance(each.content, list) for b in each.content
        )
        removed = set()
        for change in (block for block in blocks if isinstance(block, ToolChange)):
            if change.type == "tool_removal":
                removed.add(change.name)
            else:
                removed.discard(change.name)
                if change.tool.definition:
                    tools[change.name] = parse(_Tool, change.tool.definition)
        kept = (tool for name, tool in tools.items() if name not in removed)
        return [tool.as_chat() for tool in kept if tool.type == "custom"]

    def _template_options(self) -> dict[str, Any]:
        effort = self.output_config.effort
        options: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
        if self.thinking:
            options["enable_thinking"] = self.thinking.type != "disabled"
            if self.thinking.type == "disabled":
                options["reasoning_effort"] = "none"
        return options
