"""What the model needs, layer by layer."""
