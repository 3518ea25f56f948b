"""Each model's actor, which owns its state and does the I/O that `policy` decides on."""
