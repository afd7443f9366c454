"""Shape metadata."""
