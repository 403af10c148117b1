"""`kvserve schema`."""

from kvserve.cli.output import print_json


def run() -> None:
    """Print the JSON Schema of a profile."""
    from kvserve.profile.json_schema import profile_json_schema

    print_json(profile_json_schema())
