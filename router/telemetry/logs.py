"""Log output: readable on a terminal, JSON lines anywhere else."""

import json
import logging
import sys

import structlog

_ENCODER = json.JSONEncoder(default=repr, check_circular=False)  # made once, not for each line


def configure_logging(level: int = logging.INFO, *, libraries: bool = True) -> None:
    """`libraries` is for a process of our own: the standard library's logging gets the same form.

    Inside another program, which may replace `sys.stderr` and close the old one, nothing is cached.
    """
    terminal = sys.stderr.isatty()
    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(pad_event_to=24, sort_keys=False)
        if terminal
        else lambda _, __, event: _ENCODER.encode(event),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
        cache_logger_on_first_use=libraries,
    )
    if not libraries:
        return
    handler = logging.StreamHandler()  # for aiohttp and asyncio
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *processors]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
