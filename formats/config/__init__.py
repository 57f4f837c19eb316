"""What users write: settings, profiles and fixtures."""
