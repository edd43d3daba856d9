"""A pair class for each family of shapes."""
