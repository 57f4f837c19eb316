"""Runs programs: objects natively, and earlier stages on the reference evaluator."""
