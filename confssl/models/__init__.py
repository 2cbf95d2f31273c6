"""scikit-learn estimators, usable on their own."""
