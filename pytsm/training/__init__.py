"""The training loop, with its batches, splits, seeding and processes."""
