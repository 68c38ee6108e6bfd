"""Gaussians and mixtures, and their algebra."""
