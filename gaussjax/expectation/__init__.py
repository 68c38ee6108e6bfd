"""The pass: rows in, log-likelihood and statistics out. Every kind of fit goes through it."""

from gaussjax.expectation.objective import expected_log_density
from gaussjax.expectation.sweep import expect

__all__ = ["expect", "expected_log_density"]
