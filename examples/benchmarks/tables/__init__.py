"""The scikit-learn estimators on tables."""
