"""Configuration spaces, and Bayesian optimisation over them."""
