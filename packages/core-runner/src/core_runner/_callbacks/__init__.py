"""The callbacks that the package provides."""
