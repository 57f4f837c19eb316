"""Describes programs and machines to people: `show` and `devices`."""
