"""Quantizing arrays, and the products of quantized arrays."""
