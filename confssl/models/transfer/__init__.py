"""Transfer learning from tables of the same system on other hardware, workloads or releases."""
