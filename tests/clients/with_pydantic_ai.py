"""Takes a server's URL, a model and a dialect, and prints the answer after one tool call."""

import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, dialect = sys.argv[1:]
if dialect == "messages":
    model = AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none"))
else:
    kind = OpenAIChatModel if dialect == "chat" else OpenAIResponsesModel
    model = kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
agent = Agent(model, system_prompt=["Be brief.", "Be kind."], instructions="Use the tools.")


@agent.tool_plain
def read_note(path: str, lines: int) -> str:
    """Reads a note."""
    return Path(path).read_text()


async def stream_all(_, events):
    async for _ in events:
        pass


print(agent.run_sync("Read the note.", event_stream_handler=stream_all).output)
