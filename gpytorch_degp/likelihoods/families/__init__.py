"""The families that real targets, amounts and counts follow, as one likelihood."""
