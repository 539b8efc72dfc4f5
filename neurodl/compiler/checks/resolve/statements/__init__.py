"""The resolution of `import ... as`, of `assert`, and of the `order by` and `limit` of a query."""
