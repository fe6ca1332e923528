"""Constrained decoding, by llguidance, which is imported only when a constraint is first used."""
