"""Data frames and series of pandas, Polars and Arrow. None of those libraries is imported unless the caller uses it."""
