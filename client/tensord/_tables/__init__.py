"""Read the data frames and series of pandas, Polars and Arrow. None of them is imported unless the caller uses it."""
