"""Saving a trained net with its weights, for inference."""
