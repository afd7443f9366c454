"""The `tensord` command."""
