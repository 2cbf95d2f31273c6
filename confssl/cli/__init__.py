"""The command line. Its imports are lazy, so that --help is instant."""
