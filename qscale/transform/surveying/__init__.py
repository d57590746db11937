"""Finds what a jaxpr does with its parameters, and plans its rewrite. Nothing is computed."""
