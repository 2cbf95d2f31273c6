"""Encoding of variables, scaling of targets, cross-validation folds and feature selection."""
