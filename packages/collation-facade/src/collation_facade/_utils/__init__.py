"""Utilities that the other subpackages share: containers, columns, devices and shards."""
