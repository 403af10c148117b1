"""Sizing the cache from real traffic."""
