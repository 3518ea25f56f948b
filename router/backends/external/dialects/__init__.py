"""The four APIs that stream generated text. Each says how to read, extend and rejoin a stream."""

from router.backends.external.dialects.base import Dialect, TextDialect
from router.backends.external.dialects.choices import Chat, Completions
from router.backends.external.dialects.messages import Messages
from router.backends.external.dialects.responses import Responses

DIALECTS: tuple[type[TextDialect], ...] = (Chat, Completions, Messages, Responses)


def dialect_of(path: str) -> type[Dialect]:
    return next((each for each in DIALECTS if path == each.path), Dialect)
