"""The regressor on targets with an exposure, censoring, limits or a long tail."""
