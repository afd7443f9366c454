"""The connection to a service."""
