"""What every request passes before its route: authentication, the origin check and the idempotency key."""
