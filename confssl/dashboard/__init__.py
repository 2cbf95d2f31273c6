"""The live page of a run, inside the dashboard of Dask's scheduler."""
