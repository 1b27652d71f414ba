"""Selects rows by `filters`, by `split` and by the deletes of a table."""
