"""Encodes values and errors as the bytes that a store keeps."""
