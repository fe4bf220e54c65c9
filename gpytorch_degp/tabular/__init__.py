"""Models for tables: how columns are read, and the networks and prior that suit them."""
