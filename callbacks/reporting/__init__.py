"""Callbacks that show a run: on the console, in files and in trackers."""
