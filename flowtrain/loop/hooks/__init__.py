"""The callback protocol, and calling the callbacks."""
