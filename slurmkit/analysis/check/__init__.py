"""Judges nodes from what was measured on them, and chooses what to measure next. Pure."""
