"""What surrounds a call in a graph, found once for all the rewrites that can absorb it."""
