"""Small helpers that know nothing of a run: argument checks, text, files and tree paths."""
