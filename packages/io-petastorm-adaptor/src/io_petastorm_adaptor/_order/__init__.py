"""The order of an epoch, its assignment to ranks, and saved positions in it."""
