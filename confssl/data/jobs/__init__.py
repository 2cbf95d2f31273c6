"""Job traces: their readers, the split in time, and features as of each submission."""
