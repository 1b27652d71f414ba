"""Collation of samples into a batch."""
