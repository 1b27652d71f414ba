"""Loaders that wrap a Petastorm reader."""
