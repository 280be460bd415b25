"""The app's own database, as atomic blocks use it."""
