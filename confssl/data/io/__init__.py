"""File access: listing, decoding, the CSV, Parquet and workbook readers, partitioning, caching and downloads."""
