"""Packed models in files."""
