"""The families of targets that a table can have."""
