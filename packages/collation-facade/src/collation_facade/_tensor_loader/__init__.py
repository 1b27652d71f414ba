"""Batching of data that is in memory."""
