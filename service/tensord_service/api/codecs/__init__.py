"""Decode request bodies into programs, and encode their results as responses."""
