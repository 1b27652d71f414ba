"""Saves a run, and restores it bit for bit. `manager.py` is the entry point."""
