"""Flax's layers, quantized."""
