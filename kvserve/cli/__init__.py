"""One module per command. Nothing else in kvserve prints."""
