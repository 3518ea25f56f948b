"""Sharing a device: what there is, who may use how much, and the cap that a child applies."""
