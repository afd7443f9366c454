"""Programs that run whole on a worker."""
