"""The pure functions that are traced into the compiled training step."""
