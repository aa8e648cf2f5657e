"""The patches that `explain` and `check` apply for the length of one call. Every version of torch needs them."""
