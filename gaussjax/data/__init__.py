"""Users' rows: how they are read and checked, walked over and summarised."""
