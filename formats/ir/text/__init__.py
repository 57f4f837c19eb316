"""The text form of each stage. It uses Python's syntax, and is parsed but never run."""
