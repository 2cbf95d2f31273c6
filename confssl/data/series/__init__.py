"""Time series with one file per machine or job: BitBrains and Supercloud."""
