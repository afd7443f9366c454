"""Admission: a request claims memory and a slot, and waits in a fair queue until they are free."""
