"""Saved programs: their routes, the validation of one that is being saved, and the decoding of a call."""
