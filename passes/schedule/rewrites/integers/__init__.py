"""Products of quantized tensors, in integer arithmetic, and weights that are decoded where they are read.

codes.py        finds the tensors whose cells are `(codes - zero) * scale`
operands.py     lays out each side of a product in words, and quantizes the side that is not yet
products.py     writes the product
decoding.py     keeps all other integer weights from being expanded
"""
