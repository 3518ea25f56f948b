"""The `bulkhead` command and its subcommands."""

from router.cli.main import app

__all__ = ["app"]
