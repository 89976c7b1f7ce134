"""Learn from human judgments which of two machine translations is better."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, which keeps `nodeele --help` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
