"""Shard loaders among ranks, track their positions, and transfer batches to the device."""
