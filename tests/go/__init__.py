"""Go programs on lanes."""
