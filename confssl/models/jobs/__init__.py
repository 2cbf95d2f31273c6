"""Models of job demand: the tree, and the history model with its advice."""
