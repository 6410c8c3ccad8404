"""The files by which a run is locked, watched and steered. It imports no JAX."""
