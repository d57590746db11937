"""What a model costs, and what quantizing does to it."""
