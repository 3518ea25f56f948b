"""`bulkhead drill`: kills and freezes each engine under traffic, and counts what was lost."""
