"""The limits on the size of a frame."""

MAX_FRAME_BYTES = 128 << 20
MAX_EVENT_FRAME_BYTES = 8 << 20
PART_BYTES = 128 << 10
"""An engine splits its events into frames of about this size, which the router decodes quickly."""
