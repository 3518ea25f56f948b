"""Keeps a server that has keys from becoming open, and warns of one that is open to a network."""

import ipaddress
import secrets
from contextlib import suppress

import structlog
from pydantic import SecretStr

from router.config.schema import Config

log = structlog.get_logger()

_NOBODYS_KEY = SecretStr(secrets.token_hex(32))


def guard_keys(before: Config, after: Config) -> Config:
    """Returns the config to apply in place of `after`, and logs how the keys have changed.

    A list of keys that the edit empties gets one random key, which nobody is ever told.
    """
    for name in ("api_keys", "admin_keys"):
        old, new = set(getattr(before, name)), set(getattr(after, name))
        if (known := old - {_NOBODYS_KEY}) != new:
            counts = {"added": len(new - known), "removed": len(known - new), "total": len(new)}
            log.warning("keys changed", keys=name, **counts)
        if old and not new:
            advice = "nobody is let in until the file has a key again, or the server is restarted"
            log.error("no keys left", keys=name, effect=advice)
            after = after.model_copy(update={name: [_NOBODYS_KEY]})
    return after


def exposure_warning(config: Config, host: str) -> str | None:
    """Says so if a server that listens on `host` would answer other machines without a key."""
    with suppress(ValueError):
        if host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    if config.api_keys:
        return None
    return f"the host is {host} and there are no api_keys, so anyone who can reach it can use it"
