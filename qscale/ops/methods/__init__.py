"""The ways to multiply, and the one table that chooses among them."""
