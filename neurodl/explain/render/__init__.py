"""Renders explanations as text, Graphviz DOT and HTML."""
