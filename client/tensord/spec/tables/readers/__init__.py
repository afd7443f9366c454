"""One reader for each format. Each turns a file's bytes into `Cells`."""
