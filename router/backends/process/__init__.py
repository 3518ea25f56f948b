"""Bulkhead's own engine, as a process on this machine."""
