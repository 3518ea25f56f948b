"""Reads a checkpoint, and loads its weights onto the device."""
