"""A plan as a shell command, a container, a cluster manifest or a service unit."""
