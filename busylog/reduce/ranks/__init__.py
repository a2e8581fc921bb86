"""Reduction across ranks, through torch.distributed's store and with no collective.

Each rank sends its `Part` of a value to one rank, the combiner, in a `Message`. The combiner adds the parts
up, logs the `Result`, and publishes it if others wait for it. `sending` and `combining` are the two sides.
"""
