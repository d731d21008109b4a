"""The row program: what a region of a graph does to one row."""
