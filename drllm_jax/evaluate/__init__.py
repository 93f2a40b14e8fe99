"""Choosing what to ship, and measuring it on unseen questions."""
