"""Fitting routers to what the search found."""
