"""Research tools: the demo, the papers' experiments, loss comparisons and their plots. Uses only the public API."""
