"""Finding out what went wrong in a past step."""
