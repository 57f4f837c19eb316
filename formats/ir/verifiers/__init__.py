"""What the verifiers of all stages share, and the rules that a schedule must keep."""
