"""Engines that kvserve installs into its own folder."""
