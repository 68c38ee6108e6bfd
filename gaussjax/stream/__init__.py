"""Rows that do not fit in memory: sources, blocks and checkpoints."""
