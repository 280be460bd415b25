"""Implements the checkpoints inside a link, which a task reaches through `self.ckpt`.

Each reads what earlier attempts have left, does what is missing, and records it.
"""
