"""Ranking and plotting several runs."""
