"""The builder that imported models are written with, whatever their source."""
