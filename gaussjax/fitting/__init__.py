"""Fitting: the M-step, the one EM loop, and all that is built around it."""
