"""What every layer stands on: pytrees, linear algebra, input checks and chunks of rows."""
