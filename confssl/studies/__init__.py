"""`Study`, planning, and one package per study with its configuration, tasks and report."""
