"""The default fit: where to start EM, and which of its optima to keep."""
