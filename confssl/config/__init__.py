"""The matrix file: its schema, its loader, expressions and the user's code."""
