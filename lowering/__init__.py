"""The torch.compile side. Every use of the compiler's private APIs lives here.

`backend` and `global_switch` install `graph_pass`, which offers each node to the `rewrites`, and then to the `fusions`
that join several calls. Both find their surroundings with `patterns` and ask `routing` whether ours is faster.
`rounding` then makes the readers of each 16-bit value agree. `lowerings` turn our ops into calls in Inductor's wrapper.
`inspection` is `explain`, `record` and the check mode. `patches` holds all that replaces a part of PyTorch.
"""
