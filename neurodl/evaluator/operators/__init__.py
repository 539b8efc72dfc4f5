"""The physical operators: joins, filters, predicate calls and aggregation."""
