"""The implementation of each command, as a function of a `StudyContext` and the command's options.

This is the only layer that combines storage, image processing, statistics and reporting. Its names are listed in
`__init__.pyi` and imported at first use, so that each command loads only the libraries that it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
