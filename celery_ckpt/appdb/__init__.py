"""Reaches the app's own database, in which atomic blocks and pending runs commit."""
