"""DE-GP beside the other ways to get uncertainty from a network."""
