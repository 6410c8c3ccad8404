"""The names of the files that callbacks write in a run's folder."""

import re

STATS, ABANDONED_STATS = "stats.jsonl", "stats.abandoned.jsonl"
EVENTS = "events.out.tfevents.{}.flowtrain"
PREDICTIONS = "predictions"


def file_name(text: str) -> str:
    """Makes a user's name for something safe to use in a file's name."""
    return re.sub(r"[^\w.@+-]", "_", text)
