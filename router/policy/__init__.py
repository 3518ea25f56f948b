"""A model's state and every decision about it, as plain objects with no I/O and no clock."""
