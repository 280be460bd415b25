"""Provides what users write with: `CheckpointTask`, `chain` and `self.ckpt`."""
