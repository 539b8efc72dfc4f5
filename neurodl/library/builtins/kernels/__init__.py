"""Building blocks for kernels: exact array arithmetic, and Python functions applied once per distinct input."""
