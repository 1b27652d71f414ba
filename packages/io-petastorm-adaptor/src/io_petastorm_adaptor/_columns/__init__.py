"""Conversion of stored columns to the entries of a batch."""
