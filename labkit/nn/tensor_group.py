"""The workers that share each layer, as a block sees them. This one is alone: see `parallel.tensor`."""

from labkit.device import Array


class TensorGroup:
    """Between two halves of a layer, a worker has all tokens; or with `splits_sequence`, its share."""

    rank = 0
    size = 1
    splits_sequence = False

    def share_of(self, count: int) -> range:
        """This worker's, of so many heads, units or words."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, x: Array) -> Array:
        """From the tokens that a worker keeps, to all tokens."""
        return x

    def combine(self, partial: Array) -> Array:
        """From each worker's term of a sum for all tokens, to the sum for the tokens that it keeps."""
        return partial

    def total(self, x: Array) -> Array:
        """The sum over the workers, in full precision."""
        return x

    def stack(self, x: Array) -> Array:
        """Every worker's `x`, along a new first axis."""
        return x.reshape(1, *x.shape)
