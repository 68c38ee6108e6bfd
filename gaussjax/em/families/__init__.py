"""What EM needs to know of each kind of mixture."""
