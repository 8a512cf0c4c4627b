import pytest

import foreshape as fs
from foreshape import registry


@pytest.fixture(autouse=True)
def own_operators():
    """Withdraw whatever a test registers in the domain acme."""
    yield
    for operator in list(registry.operators()):
        if operator.name.startswith("acme::"):
            registry.withdraw(operator)


@pytest.fixture
def back_end():
    """Adds back ends for one test."""
    added = []

    def add(function, **options):
        added.append(function)
        fs.add_back_end(function, **options)

    yield add
    for function in added:
        fs.remove_back_end(function)
