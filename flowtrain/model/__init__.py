"""What a user declares about a model, and how Linen, NNX and plain pytrees are called alike."""
