"""The strategy in a stock GPyTorch model and loop."""
