import pytest


@pytest.fixture
def saved(store):
    """The mapping file that a run learnt."""
    return lambda run: store / "runs" / run.run_id / "mapping.yaml"
