"""Weights of 8 and 4 bits: rounding them, keeping them in a model's own modules, and reading and writing them."""
