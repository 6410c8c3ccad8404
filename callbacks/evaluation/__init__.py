"""Validation: the runner, and the inferencers that turn a pass into stats."""
