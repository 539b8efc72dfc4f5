"""Relations as Python data: the facts that a caller passes in, and the rows of a result."""
