"""Runs steps on a Dask cluster, and isolates their faults."""
