"""A stand-in card, on which the host's CUDA code runs without a GPU.

It is also a pytest plugin: `pytest -p tests.cuda.stand_in -m gpu` runs the tests that need a card on it.
"""

from tests.cuda.stand_in.runtime import stand_in_card


def pytest_configure(config):
    card = stand_in_card()
    card.__enter__()
    config.add_cleanup(lambda: card.__exit__(None, None, None))
