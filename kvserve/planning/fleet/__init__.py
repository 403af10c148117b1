"""Several profiles at once: on one machine, and across an upgrade."""
