"""Accept connections, and move bodies between the socket and the executor."""
