"""What asv tracks from commit to commit. Set CONFSSL_DATA to a data folder to add the real traces."""
