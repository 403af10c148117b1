"""Measure cache settings against a baseline: memory, speed and quality."""
