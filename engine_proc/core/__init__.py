"""The engine's loop and its step: admit, schedule, run and sample."""
