"""Takes a server's URL and a model, and prints the answer after one tool call."""

import asyncio
import sys
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike


def read_note(path: str, lines: int) -> str:
    """Reads a note."""
    return Path(path).read_text()


async def main(url, name):
    llm = OpenAILike(
        model=name,
        api_base=f"{url}/v1",
        api_key="none",
        is_chat_model=True,
        is_function_calling_model=True,
    )
    print(await FunctionAgent(tools=[read_note], llm=llm).run("Read the note."))


asyncio.run(main(*sys.argv[1:3]))
