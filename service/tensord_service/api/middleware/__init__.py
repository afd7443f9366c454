"""What happens to every request before and after its route: an id, authentication, a deadline, and the access log."""
