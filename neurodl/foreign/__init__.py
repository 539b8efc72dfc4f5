"""The interfaces by which rules call Python code. Built-ins, extensions and models all implement them."""
