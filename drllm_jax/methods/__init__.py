"""Each method turns questions into a policy."""
