"""The cost of training and predicting."""
