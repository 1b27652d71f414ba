"""Small helpers that every other subpackage may import."""
