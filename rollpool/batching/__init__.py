"""`pool.batches`: groups of rollouts, kept coming while a trainer steps."""
