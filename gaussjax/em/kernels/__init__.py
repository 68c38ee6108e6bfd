"""Four ways to turn a model's terms and the rows into statistics and a log-likelihood."""
