"""Limits on the size of a program."""

# Per file.
MAX_CHARACTERS = 32_000_000
# The files that are loaded into modules. Nested imports can multiply the instances of a file.
MAX_MODULE_FILES = 1000
# The nesting depth of operators, calls and formulas, over which later stages recurse.
MAX_DEPTH = 128
# The depth that one aggregation adds.
AGGREGATION_DEPTH = 4
# The literals in the disjunctive normal forms of all rules, in addition to one per character of the program.
MAX_DNF_LITERALS = 200_000
# The errors that one compilation reports. The same limit applies separately to warnings.
MAX_DIAGNOSTICS = 100
