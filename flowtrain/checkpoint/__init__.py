"""Saving and resuming runs, and reading and writing weight files."""
