"""Starting, verifying and keeping an engine alive."""
