"""Notifications: what is said, in each service's form, and how it gets there."""
