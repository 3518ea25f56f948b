"""The output of a request that went to another server."""

from engine_proc.protocol import Relayed
from router.backends.output import Output, Part


class RelayedStream(Output):
    """Another server cannot take up an answer where it broke off, so a begun one cannot resume."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Relayed] = []

    def add(self, part: Part, *, keep: bool) -> None:
        if not isinstance(part, Relayed):
            super().add(part, keep=keep)
            return
        self.can_resume, self.prompt_tokens = False, part.prompt_tokens
        self.generated_tokens += part.tokens
        if keep:
            self.parts.append(part)
        if part.finish_reason:
            self.open_choices.clear()
            self.finish_reason = part.finish_reason
