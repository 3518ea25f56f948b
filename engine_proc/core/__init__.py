"""The engine's loop, its intake of requests, and its step: schedule, run and sample."""
