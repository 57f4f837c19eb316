"""The built-in profiles: YAML files of settings."""
