"""Ways to lay a 4-D tensor in memory. Whatever lies between its elements is NaN."""

import math

# Each takes a maker of poisoned buffers and the four sizes, and returns a view with those sizes.
STRIDES = {
    "contiguous": lambda new, a, b, c, d: new(a, b, c, d),
    "heads_first": lambda new, a, b, c, d: new(a, c, b, d).transpose(1, 2),
    "rows_first": lambda new, a, b, c, d: new(b, a, c, d).transpose(0, 1),
    "every_other_row": lambda new, a, b, c, d: new(a, 2 * b, c, d)[:, ::2],
    "one_of_three": lambda new, a, b, c, d: new(a, b, 3, c, d)[:, :, 1],
    "wide_rows": lambda new, a, b, c, d: new(a, b, c, d + 8)[..., :d],
    "odd_rows": lambda new, a, b, c, d: new(a, b, c, d + 1)[..., :d],
    "offset_one": lambda new, a, b, c, d: new(a * b * c * d + 1)[1:].view(a, b, c, d),
    "last_stride_two": lambda new, a, b, c, d: new(a, b, c, 2 * d)[..., ::2],
    "transposed": lambda new, a, b, c, d: new(a, b, d + 3, c + 2)[:, :, 1:-2, 1:-1].mT,
}


def restrided(tensor, name):
    def new(*shape):
        return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)

    return STRIDES[name](new, *tensor.shape).copy_(tensor)
