"""Qualified names, and the names of compiler-generated relations and variables.

A generated name starts with `#`, which no identifier in source text can.
"""


def qualify_name(namespace: str, name: str) -> str:
    """Return the name by which the main program knows `name` of the module `namespace`: `g.reach` or `$g.vector`."""
    return f"${namespace}{name[1:]}" if name.startswith("$") else namespace + name


def is_generated(name: str) -> bool:
    return name.startswith("#")


def derive_name(owner: str, suffix: str) -> str:
    """Return the name of a generated relation that belongs to `owner`, such as `#path.seeds`."""
    return f"#{owner.lstrip('#')}.{suffix}"
