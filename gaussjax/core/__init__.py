"""What every layer stands on: pytrees, linear algebra, the two drivers and the machine."""
