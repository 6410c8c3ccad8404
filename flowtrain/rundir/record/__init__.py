"""run.json: how each launch of a run was started, with its secrets withheld."""
