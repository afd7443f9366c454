"""Conversion of the data that a caller passes as a tensor to a NumPy array."""
