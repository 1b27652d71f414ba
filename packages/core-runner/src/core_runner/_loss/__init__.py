"""Item counts and loss weights, which make several batches equal one large batch."""
