"""Resume an iterable that has no `state_dict`, by reopening it under the same RNG state.

core-runner and loaders-combined hold identical copies of this package. Read it in this order:

- `replayable`: the state of such an iterable, and how a resume restores and verifies a position.
- `replay_iterator`: one pass, and the RNG state under which it is opened and read.
- `sampler_override`: skipping a `DataLoader`'s indices without loading them.
- `batch_recorder`: the checksum of the last delivered batch, which a resume reloads and compares.
- `dataset_state`: the state that a map-style dataset declares.
- `load_history`: detecting state that it does not declare, in a resume between passes.
- `workers`, `torchdata`: seeding workers, saving their RNG state, and detecting duplicate batches.
- `generators`, `isolated_rng`: finding, saving and swapping random generators.
- `introspection`, `checksums`: helpers.
"""
