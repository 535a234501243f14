"""Dask, read and drained from outside, with no change to how it is started."""
