import random

import numpy as np

from simflow_native.repeats import longest_repeat


def plain_longest_repeat(items, times):
    for length in range(len(items) // times, 0, -1):
        for first in range(len(items) - length * times + 1):
            if items[first : first + length * times] == items[first : first + length] * times:
                return first, length
    return 0, 0


def test_it_finds_what_trying_every_block_finds():
    rng = random.Random(0)

    def some(most):
        return rng.choices(range(kinds), k=rng.randint(0, most))

    for _ in range(3000):
        kinds, times = rng.randint(1, 4), rng.randint(2, 5)
        items = some(8) + some(6) * rng.randint(0, times + 1) + some(8)
        found = longest_repeat(np.array(items, np.int64), times)
        assert found == plain_longest_repeat(items, times), (items, times)
