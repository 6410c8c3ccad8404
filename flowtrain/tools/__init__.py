"""What can be done with a config or a run's folder besides training."""
