"""Iteration to a fixed point. Only the result knows what a Gaussian is."""
