"""Authentication: the API keys that identify tenants, the origin check, and the certificates of a cluster."""
