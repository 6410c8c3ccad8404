"""Where a run begins: afresh, from a checkpoint of its own, or from another run's."""
