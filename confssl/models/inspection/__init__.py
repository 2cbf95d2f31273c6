"""Global sensitivity analysis of a fitted guided model."""
