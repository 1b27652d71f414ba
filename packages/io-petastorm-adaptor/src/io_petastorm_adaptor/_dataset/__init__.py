"""The row groups and columns of a source, and the rows that filters select."""
