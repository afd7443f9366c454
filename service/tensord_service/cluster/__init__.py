"""The processes behind the API server: the scheduler and the workers."""
