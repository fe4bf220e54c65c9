"""The time and memory of each public call, beside a peer's."""
