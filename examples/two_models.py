"""Two models inside one asyncio program, with no HTTP: find a note, then answer from it."""

import asyncio
from pathlib import Path

from router import Router

NOTES = [
    "The bakery on Mill Road opens at seven in the morning.",
    "The ferry to the island takes forty minutes.",
    "The library lends up to twelve books at a time.",
]
QUESTION = "How long does the boat trip take?"


async def main():
    async with Router.open(Path(__file__).with_name("two_models.yaml")) as router:
        asked, *notes = await router.embed("embed", [QUESTION, *NOTES])
        closeness = [sum(a * b for a, b in zip(asked, note, strict=True)) for note in notes]
        note = NOTES[closeness.index(max(closeness))]
        print(f"Found: {note}")

        messages = [{"role": "user", "content": f"{note}\n\n{QUESTION}"}]
        async for part in router.stream("chat", messages, temperature=0, max_tokens=40):
            print(part.text, end="", flush=True)
        print()


asyncio.run(main())
