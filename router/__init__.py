"""Bulkhead's router: the config, one supervised actor for each model, and the HTTP server."""

from engine_proc.protocol import Conversation, Generate, RequestError, Sampling
from router.config.document import ConfigError
from router.router import Router

__all__ = ["ConfigError", "Conversation", "Generate", "RequestError", "Router", "Sampling"]
