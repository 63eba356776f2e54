import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """The models are tiny, and another test runs beside this one."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
