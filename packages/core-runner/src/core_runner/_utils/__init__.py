"""Helpers that know nothing of a run: checks, errors, batches, devices and random state."""
