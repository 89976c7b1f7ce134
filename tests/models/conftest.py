import sys
from types import ModuleType

import pytest

from nodeele.models.judge import JUDGES


@pytest.fixture
def register_judge(monkeypatch):
    """Return a function that adds a component to `JUDGES`, as an entry point would."""
    module = ModuleType("judge_plugins")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def register_component(name, component):
        setattr(module, name, component)
        monkeypatch.setitem(JUDGES.plugin_references, name, f"{module.__name__}:{name}")

    return register_component
