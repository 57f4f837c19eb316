"""The converters, by family of operator. `table` imports them all."""
