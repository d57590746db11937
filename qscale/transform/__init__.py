"""Quantizes any JAX function, by rewriting its jaxpr. docs/architecture.md has the plan."""
