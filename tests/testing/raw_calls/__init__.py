"""For each raw op, a generator of valid random arguments and a NumPy reference implementation.

`OP_SPECS` maps the name of an op's Python function to an `OpSpec`.
"""

from tests.testing.raw_calls import attention, bags, dynamic, interactions, products, updates

OP_SPECS = products.OP_SPECS | updates.OP_SPECS | bags.OP_SPECS | dynamic.OP_SPECS
OP_SPECS |= attention.OP_SPECS
OP_SPECS |= interactions.OP_SPECS
