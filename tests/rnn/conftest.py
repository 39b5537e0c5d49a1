import pytest

from tests.support import implementations


@pytest.fixture(params=implementations("reference", "xla", "native", "pallas"))
def implementation(request):
    return request.param


@pytest.fixture(autouse=True)
def _interpret_pallas(request, monkeypatch):
    """Tests with the parameter `implementation="pallas"` interpret the GPU's kernel."""
    call = getattr(request.node, "callspec", None)
    if call and call.params.get("implementation") == "pallas":
        monkeypatch.setenv("JAXOPS_PALLAS_INTERPRET", "1")
