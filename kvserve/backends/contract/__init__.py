"""What planning, supervision, import, export and compare ask of an engine's package."""
