import pytest

from tests.support import implementations


@pytest.fixture(params=implementations("reference", "xla", "native"))
def implementation(request):
    return request.param
