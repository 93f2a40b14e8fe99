"""Routers and gates, and the policy that gives a prompt its route."""
