"""The functions, predicates and aggregators that programs can call: built in, or written in Python by users."""
