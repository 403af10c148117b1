"""Put a plan's command to the installed engine, and remember what it says."""
