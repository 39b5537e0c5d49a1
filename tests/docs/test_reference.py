"""The API reference has every public name."""

import importlib
import inspect
import pathlib
import pkgutil
import re

import jaxops

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def test_the_reference_lists_each_public_name_once():
    inner = [each.name for each in pkgutil.iter_modules(jaxops.__path__) if each.name[0] != "_"]
    modules = [jaxops, *(importlib.import_module(f"jaxops.{name}") for name in inner)]
    public = [
        f"{module.__name__}.{name}"
        for module in modules
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    ]
    listed = re.findall(r"^\.\. auto(?:class|function):: (.+)", (DOCS / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted(public)
