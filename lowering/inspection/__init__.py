"""`explain`, `record` and `check`: how a report is filled, and how a graph is compiled to be looked at or checked."""
