import threading
import time
from functools import partial
from itertools import count

import pytest

from streamscale.execution.prefetch import prefetch_items, prefetch_results


def wait_and_return(number):
    time.sleep(0.002 * (number % 3))
    return number


@pytest.mark.parametrize("thread_count", [0, 1, 4])
def test_results_are_ordered_and_close_stops_threads(thread_count):
    previous_threads = set(threading.enumerate())
    numbers = count()
    results = prefetch_results(
        (partial(wait_and_return, number) for number in numbers), thread_count
    )
    assert [next(results) for _ in range(20)] == list(range(20))
    results.close()
    assert next(numbers) <= 20 + thread_count + 1
    assert set(threading.enumerate()) <= previous_threads


def test_items_are_produced_on_background_thread_until_error():
    def iter_items():
        yield threading.get_ident()
        yield None
        raise KeyError("third")

    items = prefetch_items(iter_items())
    assert next(items) != threading.get_ident()
    assert next(items) is None
    with pytest.raises(KeyError, match="third"):
        next(items)
    assert list(prefetch_items(range(5))) == list(range(5))
