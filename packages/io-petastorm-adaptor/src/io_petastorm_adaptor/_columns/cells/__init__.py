"""Columns that are decoded one cell at a time, after the shuffle."""
