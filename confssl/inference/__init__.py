"""Fits, saves and applies models outside a benchmark run."""
