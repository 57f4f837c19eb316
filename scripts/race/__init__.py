"""ocannlc against other engines. `scripts/race.sh` runs it."""
