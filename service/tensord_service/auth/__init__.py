"""Credentials: the API keys that identify tenants, and the certificates of a cluster."""
