"""One training run: the loop, its hooks, its stats, and its start and end."""
