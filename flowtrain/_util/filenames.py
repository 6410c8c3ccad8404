"""The names of the files that several modules use in a run's folder."""

import re

STATS, ABANDONED_STATS = "stats.jsonl", "stats.abandoned.jsonl"
EVENTS = "events.out.tfevents.{}.flowtrain"
HISTORY, ROLLBACK = "history.bin", "rollback.json"
PREDICTIONS, SAMPLES = "predictions", "samples"
RERUNS = "reruns"  # it has a numbered folder for each `trainer.rerun`
EVAL, SCORED = "eval", "scored.json"  # the folder of `flowtrain eval`, and its list of checkpoints


def file_name(text: str) -> str:
    """Makes a user's name for something safe to use in a file's name."""
    return re.sub(r"[^\w.@+-]", "_", text)
