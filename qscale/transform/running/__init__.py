"""Runs a jaxpr as its plan says."""
