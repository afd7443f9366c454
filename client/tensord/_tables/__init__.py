"""Read and build the frames and series of pandas, Polars and Arrow. None is imported unless the caller uses it."""
