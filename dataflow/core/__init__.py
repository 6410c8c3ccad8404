"""The private machinery under the named sources and stages."""
