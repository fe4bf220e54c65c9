"""`from_networks` with nothing set, against a plain ensemble and three other detectors of unfamiliar inputs."""
