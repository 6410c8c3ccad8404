"""Local steps: replicas that train apart, and meet at the end of each round."""
