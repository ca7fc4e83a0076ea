"""Builders of well-known networks."""
