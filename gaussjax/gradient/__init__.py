"""Fitting by gradient, and standard errors from the curvature."""
