"""Predictors, which compute the answers of a model predicate as arrays by calling a model through the gateway."""
