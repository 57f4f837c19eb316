"""A max pool's gradient is zero at all but one tap of each window, so the sums that read it take only that tap.

    dw[i0, i1] = dot(unpooled[i0, k0], x[k0 + i1], over=[28])    ->    p1 = position(places[i0, k0], 2)
                                                                       dw[i0, i1] = dot(values[i0, k0],
                                                                                        x[2*k0 + p1 + i1], over=[14])

That serves all three gradients of the convolution before the pool. It applies to a CPU's training step, with
numerics.reorder.
"""
