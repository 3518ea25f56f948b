"""Bulkhead's router: the config, one supervised actor for each model, and the HTTP server."""

from engine_proc.protocol import RequestError
from router.config.document import ConfigError
from router.router import Router
from router.schemas.results import Call, Choice, Completion, Ranked, Usage
from router.status import Change, DeviceStatus, ModelStatus, ReloadResult
from router.telemetry.timeline import Happening

__all__ = [
    "Call",
    "Change",
    "Choice",
    "Completion",
    "ConfigError",
    "DeviceStatus",
    "Happening",
    "ModelStatus",
    "Ranked",
    "ReloadResult",
    "RequestError",
    "Router",
    "Usage",
]
