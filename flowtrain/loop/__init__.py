"""The training loop, the callback protocol, and everything that happens between steps."""
