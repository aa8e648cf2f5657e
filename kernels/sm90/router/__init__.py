"""The router of a layer of experts: each token's choice, and the sort of all choices by expert."""
