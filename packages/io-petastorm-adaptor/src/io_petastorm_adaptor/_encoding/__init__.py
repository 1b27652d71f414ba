"""Encodes categories as ids and numbers as scores or bins, alike for training and serving."""
