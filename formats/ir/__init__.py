"""The IR of each stage: its records, its verifier and its text form."""
