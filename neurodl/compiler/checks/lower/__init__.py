"""Lowering: turns the typed HIR into flat IR rules, and checks that every variable is bound."""
