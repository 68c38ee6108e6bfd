"""Expectation-maximisation: the pass over the rows, the M-step, and runs of both."""
