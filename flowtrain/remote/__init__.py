"""What a run and an outside observer share. It imports no JAX, so that commands start quickly."""
