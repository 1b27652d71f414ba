"""Decoders for cells that hold serialized arrays or image files."""
