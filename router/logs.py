"""Log output: readable on a terminal, JSON lines anywhere else."""

import logging
import sys

import structlog


def configure_logging(level: int = logging.INFO, *, libraries: bool = True) -> None:
    """With `libraries`, the standard library's logging gets the same form."""
    terminal = sys.stderr.isatty()
    processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(pad_event_to=24, sort_keys=False)
        if terminal
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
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
