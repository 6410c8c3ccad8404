"""Logged values, on their way from the devices to the callbacks."""
