"""Running programs: the devices, the workers, and the way through the steps."""
