"""Executes an epoch's order: builds windows and batches in threads, in bounded memory."""
