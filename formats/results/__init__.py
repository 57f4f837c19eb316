"""What commands leave behind: bench rows, training logs, lock files, traces and JUnit XML."""
