"""Pseudo-labelling of a pool of configurations."""
