"""Stores checkpoint files on a file system or at a URL."""
