"""One runtime for many tenants: who holds what, who may run now, and what a request leaves behind."""
