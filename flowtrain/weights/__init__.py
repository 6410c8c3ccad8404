"""Other people's weights in, and ours out."""
