"""State of which each rank holds only a part: what its pieces are, who stores each, and how they are cut anew."""
