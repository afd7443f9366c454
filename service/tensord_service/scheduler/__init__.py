"""The scheduler shares memory and slots among tenants, and decides when each request may run."""
