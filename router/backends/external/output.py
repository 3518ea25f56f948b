"""The output of a request that went to another server."""

from engine_proc.protocol import Relayed
from router.backends.output import Output, Part


class RelayedStream(Output):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Relayed] = []

    def add(self, part: Part, *, keep: bool) -> None:
        if not isinstance(part, Relayed):
            super().add(part, keep=keep)
            return
        self.has_begun |= bool(part.data)
        self.prompt_tokens = part.prompt_tokens or self.prompt_tokens or 0
        self.generated_tokens += part.tokens
        if keep:
            self.parts.append(part)
        if part.finish_reason:
            self.open_choices.clear()
            self.finish_reason = part.finish_reason
