"""Every example in a docstring, the README and docs/ runs as it stands."""

import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
import jaxops.nnx
from tests.support import cuda_marks

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxops, jaxops.interop, jaxops.nnx)
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.fixture(autouse=True)
def _as_a_user_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxops": jaxops}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names):
        runner.run(test)
    assert runner.tries and not runner.failures


def with_marks(page):
    """The how-to in architecture.md launches a CUDA kernel."""
    marks = cuda_marks() if page.name == "architecture.md" else ()
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES])
def test_page(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for target in re.findall(r"\]\(([\w./-]+)[)#]", text):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page.name, "exec", dont_inherit=True), namespace)
