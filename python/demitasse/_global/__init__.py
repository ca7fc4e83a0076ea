"""Tensors that lie on several processes."""
