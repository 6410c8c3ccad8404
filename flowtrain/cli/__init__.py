"""The `flowtrain` command."""
