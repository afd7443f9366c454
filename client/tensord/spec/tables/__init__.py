"""Tables as people save them: CSV in, a tensor of the numeric columns, and the results beside the other columns."""
