from importlib.util import find_spec

import pytest

requires_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed (it has no build for Python 3.15)")
