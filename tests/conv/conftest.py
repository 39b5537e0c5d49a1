"""The ways to run a convolution, for the tests of this folder."""

import pytest

from tests.support import implementations


@pytest.fixture(params=implementations("reference", "xla", "native", "cuda"))
def depthwise_implementation(request):
    return request.param
