"""Profile x hardware x model x engine -> findings, memory and a launch command."""
