"""`scallopy.Context`. It is separate from `BaseContext`, which `Module` imports, to avoid an import cycle."""

from typing import Any

from neurodl.scallopy.base_context import BaseContext


class Context(BaseContext):
    """A program with its facts, which a script extends, runs, or wraps in a PyTorch module."""

    def forward_function(self, output: str | None = None, output_mapping: Any = None, **options: Any) -> Any:
        """Return a `Module` that sees later changes to this context. `options` are keywords of `Module`."""
        from neurodl.scallopy.module import Module

        return Module(context=self, output_relation=output, output_mapping=output_mapping, **options)
