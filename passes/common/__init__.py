"""What several passes compute or build."""
