"""Training images stored decoded, each squeezed into a square, so that a run need only copy them.

A prepared dataset keeps them in its folder `decoded`. `pixels.u8` there is the squares end to end,
in the order of the training split. `table.npz` has a row for each, and is written last.
"""
