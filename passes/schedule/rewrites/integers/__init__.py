"""Products of quantized tensors, in integer arithmetic, and weights that are decoded where they are read.

codes.py         finds the tensors whose cells are `(codes - zero) * scale`
products.py      decides how each product of such tensors is summed
loops.py         cuts its reduced axes into groups and words
operands.py      lays out each side in words, and quantizes a side that is not yet
arithmetic.py    writes the product
decoding.py      keeps all other integer weights from being expanded
"""
