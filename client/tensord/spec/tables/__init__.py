"""Read a CSV table as a tensor of its numeric columns, and write an op's results next to its other columns."""
