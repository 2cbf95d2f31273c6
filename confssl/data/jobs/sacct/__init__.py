"""Reads Slurm accounting exports."""
