"""Weight formats whose scales or zero points enter the mainloop. One file a format.

A format is a hashable description, and part of a kernel's spec. Its tensors are `Request.a_scales` and each
`Weight`'s `scales` and `zeros`.
"""
