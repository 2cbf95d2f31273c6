"""Finished cells on disk: saving, resuming and provenance."""
