"""Saved programs: their routes, the check when one is saved, and a call of one."""
