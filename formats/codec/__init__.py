"""Between IR records and the bytes of an IR file."""
