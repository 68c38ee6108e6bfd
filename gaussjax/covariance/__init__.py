"""How a covariance is stored, and how the covariances of a mixture are constrained."""
