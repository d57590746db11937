"""Linen models, NNX models and functions, as programs for the rewrite."""
