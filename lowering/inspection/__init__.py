"""`explain` and `record`: how a report is filled, and how a graph is compiled only to be looked at."""
