"""What the optimizers and averages share, above both back ends.

`pipeline` writes a step as arithmetic on the symbols of `graph`. `plan` orders that into
statements, which each back end spells in its own language. A `runner` checks the caller's arrays
against the `layout` of the weights and launches the result.
"""
