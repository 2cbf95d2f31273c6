"""Cells, steps, metrics, protocols, the registry, and helpers that several layers share."""

__version__ = "0.1.0"
