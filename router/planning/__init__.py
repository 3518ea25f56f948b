"""Turns a model's settings into a plan: its files, its share, and a device for each replica."""
