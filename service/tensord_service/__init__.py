"""The tensord service. Internal: start it with `tensord serve` or `tensord.embedded()`."""
