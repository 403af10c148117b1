"""Runs in vLLM's own Python: its parser, workers and cache planner, with the model on the meta device."""
