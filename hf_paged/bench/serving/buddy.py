"""The allocator that the paper gives Orca."""


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


class BuddyAllocator:
    """Hands out runs of blocks whose length is a power of two, and whose start is a multiple of it.

    The arena starts as one run for each bit of its size. Their buddies would end past it, so they never merge.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_used = 0
        # The starts of the free runs, indexed by log2 of their length.
        self._free: list[set[int]] = [set() for _ in range(num_blocks.bit_length())]
        for order, starts in enumerate(self._free):
            if num_blocks >> order & 1:
                starts.add(num_blocks >> order + 1 << order + 1)

    def how_many_fit(self, num_blocks: int) -> int:
        wanted = (num_blocks - 1).bit_length()
        return sum(len(starts) << extra for extra, starts in enumerate(self._free[wanted:]))

    def allocate(self, num_blocks: int) -> range:
        """Takes the first of the smallest free runs that hold `num_blocks`, and splits it down to size.

        The caller must have checked that one fits.
        """
        wanted = (num_blocks - 1).bit_length()
        order = next(order for order in range(wanted, len(self._free)) if self._free[order])
        start = min(self._free[order])
        self._free[order].remove(start)
        for lower in range(wanted, order):
            self._free[lower].add(start + (1 << lower))
        self.num_used += 1 << wanted
        return range(start, start + (1 << wanted))

    def free(self, run: range) -> None:
        start, order = run.start, len(run).bit_length() - 1
        self.num_used -= len(run)
        while (buddy := start ^ 1 << order) in self._free[order]:
            self._free[order].remove(buddy)
            start, order = min(start, buddy), order + 1
        self._free[order].add(start)
