"""Readers to Dask dataframes, cleaning, splits and simulators."""
