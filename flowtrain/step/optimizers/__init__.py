"""The model's Optax optimizers, and finding one's way in their state."""
