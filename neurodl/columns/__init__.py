"""Sets, indexes and sorting over columns of codes: the int32 or int64 values that `neurodl.values` encodes."""
