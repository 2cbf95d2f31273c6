"""The members of the guided model, their weighted ensemble, and its prediction intervals."""
