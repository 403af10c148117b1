"""Downloading and converting weights."""
