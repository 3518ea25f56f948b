"""What to do about an engine and its requests. Plain decisions, with no I/O and no clock."""
