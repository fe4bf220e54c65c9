"""Plain Gaussian-process arithmetic: regression, sites, joint draws, and fitting a prior. It knows no ensemble."""
