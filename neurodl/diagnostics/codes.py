"""The catalogue of diagnostics. A code that starts with `E` is an error, and one that starts with `W` a warning."""

from msgspec import Struct


class DiagnosticKind(Struct, frozen=True):
    """`message` and `hint` are templates for `str.format`."""

    code: str
    message: str
    hint: str | None = None


# Text
UNEXPECTED_TOKEN = DiagnosticKind("E101", "expected {expected}, but found {actual}")
UNCLOSED_TOKEN = DiagnosticKind("E102", "this {category} is never closed")
BAD_CHAR = DiagnosticKind("E103", "a char is exactly one character", "a String is written in double quotes")
BAD_TIME = DiagnosticKind("E104", "unreadable {type}: {reason}")
BAD_IMPORT = DiagnosticKind("E105", "cannot import `{path}`: {reason}", "the path is relative to the importing file")
IMPORT_CYCLE = DiagnosticKind("E106", "`{path}` imports itself", "move what the files share into a file of its own")
NOT_A_FORMULA = DiagnosticKind("E107", "this is a value, but an atom or a comparison is needed here")
NOT_A_VALUE = DiagnosticKind(
    "E108", "this is a formula, but a value is needed here", "join formulas with `and`, `or` and `not`"
)
BANG_BEFORE_ATOM = DiagnosticKind("E109", "`!` negates a bool value, not an atom", "write `not {atom}`")
NOT_AN_ATOM = DiagnosticKind(
    "E110",
    "`not` takes one atom, `exists` or `forall`",
    "negate a comparison with `!(...)`; give a longer formula a rule of its own, and negate that",
)
TOO_LONG = DiagnosticKind("E111", "the file has more than {limit:,} characters", "load data with `@file` or `--input`")
TOO_DEEP = DiagnosticKind("E112", "this is nested more than {limit} levels deep", "split it over several rules")
DNF_TOO_LARGE = DiagnosticKind(
    "E113",
    "expanding `or` or `;` makes the program too large",
    "give each `(... or ...)` a relation of its own, and join those; for a head with hundreds of atoms, "
    "list their values in a relation and use `disjunct`",
)
NOT_UNICODE = DiagnosticKind("E114", "this is not a Unicode character", "save the program as UTF-8")

# Declarations
DUPLICATE_DECLARATION = DiagnosticKind(
    "E201", "the {category} `{name}` is declared twice", "remove or rename one of them"
)
UNKNOWN_TYPE = DiagnosticKind("E202", "unknown type `{name}`")
TYPE_CYCLE = DiagnosticKind("E203", "the type `{name}` is defined in terms of itself")
BAD_ENUM_VALUE = DiagnosticKind("E204", "the value of `{name}` must be an integer of at least {minimum}")
NOT_CONSTANT = DiagnosticKind(
    "E205", "this is not a constant", "write a literal, an earlier constant or an entity term"
)
EXTERN_MISMATCH = DiagnosticKind("E206", "no foreign predicate `{name}` with these columns is registered")
CANNOT_BE_NULLABLE = DiagnosticKind("E207", "{subject} cannot be nullable", "remove the `?`")

# Types
WRONG_ARITY = DiagnosticKind("E301", "`{name}` takes {expected}, but has {actual} here")
TYPE_MISMATCH = DiagnosticKind("E302", "{context} is {expected}, but this is {actual}")
NO_MATCHING_SIGNATURE = DiagnosticKind("E303", "`{name}` cannot be applied to {actual}")
BAD_CAST = DiagnosticKind("E304", "cannot cast {actual} to `{target}`")
OUT_OF_RANGE = DiagnosticKind("E305", "this number does not fit {type}")
TYPE_ARGUMENTS = DiagnosticKind("E306", "`{name}` takes {expected}")
BAD_FORMAT = DiagnosticKind(
    "E307",
    "this pattern cannot format its arguments: {reason}",
    "a placeholder is `{{}}`, or `{{:spec}}` such as `{{:02}}` or `{{:.2}}`",
)
MISPLACED_NULL = DiagnosticKind(
    "E308",
    "`null` is not allowed here",
    "put it in a column whose declared type has a `?`, as in `type p(x: i32?)`, or test for it with `x == null`",
)
BAD_NAMED_ARGUMENT = DiagnosticKind("E309", "`{relation}` {problem}")
INVALID_ARGUMENT = DiagnosticKind("E310", "`{name}` has an invalid argument: {reason}")

# Names
UNKNOWN_FUNCTION = DiagnosticKind("E401", "unknown function `{name}`")
UNKNOWN_VARIANT = DiagnosticKind("E402", "unknown variant `{name}`")
UNKNOWN_AGGREGATOR = DiagnosticKind("E403", "unknown aggregator `{name}`")
UNKNOWN_ATTRIBUTE = DiagnosticKind("E404", "unknown attribute `@{name}`")
UNKNOWN_RELATION = DiagnosticKind("E405", "unknown relation `{name}`")
FOREIGN_DEFINED = DiagnosticKind(
    "E406", "`{name}` is a foreign predicate, so it cannot be defined", "pick another name"
)
FOREIGN_QUERIED = DiagnosticKind(
    "E407",
    "`{name}` is a foreign predicate, so it cannot be queried",
    "use it in a rule that binds its inputs, and query that rule's relation",
)
PLUGIN_FAILED = DiagnosticKind("E408", "the plugin for `{name}` failed: {reason}")
UNDEFINED_UNDER_NEGATION = DiagnosticKind(
    "E409",
    "`{name}` is never declared, defined or supplied, but {dependent} depends on it",
    "give it facts, rules or an input, or declare it with `type` if it may be empty",
)
UNKNOWN_SORT_KEY = DiagnosticKind("E420", "`{relation}` has no column `{name}` to order by")
BAD_LIMIT = DiagnosticKind("E421", "`limit` takes an integer, 0 or more")
UNKNOWN_MODULE = DiagnosticKind(
    "E422", "no module is imported as `{name}`", 'import one with `import "file.ndl" as {name}`'
)
UNKNOWN_MEMBER = DiagnosticKind("E423", "the module `{module}` has no {category} `{name}`")
QUALIFIED_NAME = DiagnosticKind("E424", "`{name}` cannot be declared here, because it has a `.`")
TOO_MANY_IMPORTS = DiagnosticKind(
    "E425", "the modules have more than {limit:,} files, counting a file once for each instance"
)

# Variables
VARIABLE_IN_FACT = DiagnosticKind(
    "E501", "a fact cannot hold a variable, such as `{name}`", 'for text write "{name}"; a rule needs a body'
)
UNBOUND_VARIABLE = DiagnosticKind(
    "E502", "the variable `{name}` is not bound", "bind it with a positive atom, or with `{name} == ...`"
)
MISPLACED_WILDCARD = DiagnosticKind("E503", "`_` is not allowed {position}", "use a variable that the body binds")
CONSTANT_AS_VARIABLE = DiagnosticKind(
    "E504", "`{name}` is a constant, but a variable is needed here", "pick another name"
)
NOT_A_VARIABLE = DiagnosticKind("E505", "a variable is needed here")
MISPLACED_PATTERN = DiagnosticKind(
    "E506",
    "a pattern can only be a whole argument of an atom or of another pattern",
    "create an entity with `new {name}(...)`, or match one with `case e is {name}(...)`",
)

# Aggregation
AGGREGATOR_SHAPE = DiagnosticKind("E601", "`{name}` takes {expected}, but has {actual} here")
BAD_PARAMETER = DiagnosticKind("E602", "`{name}` {problem}")
CANNOT_FORCE = DiagnosticKind("E603", "`{name}` does not take `!`", "remove the `!`")
FORALL_WITHOUT_IMPLIES = DiagnosticKind(
    "E604", "the body of `forall` must be an implication", "write `forall(x: member(x) implies good(x))`"
)
UNEVEN_BRANCHES = DiagnosticKind(
    "E605",
    "the `or` branches of this `{name}` bind different variables, so it is unclear what counts once",
    "list the variables that identify a row, as in `{name}[id](...)`",
)
NOT_STRATIFIED = DiagnosticKind(
    "E606",
    "{name} depends on itself through {cause}",
    "a negated or aggregated relation must be complete first, so it cannot be part of the recursion",
)
EVIDENCE_ON_MARGINALS = DiagnosticKind(
    "E607",
    "this evidence depends on `{name}`, whose result depends on the evidence",
    "observe the input of `{name}` instead",
)
ACCIDENTAL_GROUP_KEY = DiagnosticKind(
    "E608",
    "the variable `{name}` occurs in several aggregations and nowhere else, so it would group all of them",
    "rename it in one of them; to group by it, bind it outside them or add it to the head",
)

# Attributes
BAD_ATTRIBUTE = DiagnosticKind("E701", "`@{name}` {problem}")
BAD_FILE = DiagnosticKind("E702", "{problem}")
BAD_DEMAND = DiagnosticKind(
    "E703",
    "invalid demand pattern: {problem}",
    'write one `b` (bound) or `f` (free) for each column, as in `@demand("bf")`',
)
BAD_GOAL = DiagnosticKind("E704", "`{name}` cannot be the goal: {problem}")
REJECTED_DECLARATION = DiagnosticKind("E705", "{problem}")

# Warnings
UNDEFINED_RELATION = DiagnosticKind(
    "W001", "`{name}` is never declared or defined, so it is empty", "give it facts, rules or an input"
)
ALWAYS_EMPTY = DiagnosticKind("W002", "`{name}` can never have rows: {reason}")
SINGLETON_VARIABLE = DiagnosticKind("W003", "the variable `{name}` is used only once", "write `_` if any value will do")
CONSTANT_TOO_LATE = DiagnosticKind(
    "W004", "`{name}` is a variable here, as the constant is declared later", "move the declaration up"
)
NO_DEMAND = DiagnosticKind(
    "W005",
    "nothing binds column {column} of the on-demand relation `{name}`, so this atom demands no rows",
    "bind it elsewhere in the body",
)
FUNCTION_WITHOUT_BODY = DiagnosticKind(
    "W006", "`{name}` has no attribute to give it a body, so this declares nothing", "add one, or remove it"
)
IGNORED_ATTRIBUTE = DiagnosticKind("W007", "`@{name}` has no effect {position}")
FORCED_ANSWERS = DiagnosticKind(
    "W008",
    "`{aggregator}!` takes every possible answer of `{name}` as true",
    "give `{name}` the option `decide = true` to keep only its likeliest answer",
)
ONLY_NEGATED = DiagnosticKind(
    "W009", "`{name}` occurs only under `not`, so each use is a wildcard of its own", "bind it with a positive atom"
)
NO_EMPTY_GROUPS = DiagnosticKind(
    "W010",
    "this `{name}` has no result for a value of `{key}` for which it would be {truth}",
    "list the groups, as in `{name}(... where {key}: ...)`",
)
NO_INPUT = DiagnosticKind(
    "W011",
    "no column of `{name}` is `bound`, so its model gets no input and generates every column",
    "write `bound` before each input, or `free` before a column if this is meant",
)
RANKING_OF_CERTAIN_ROWS = DiagnosticKind(
    "W012",
    "`{name}` orders rows by probability, but these rows are certain, so the lowest values come first",
    "use `sort` or `max` for the highest values, or `any<k>` if any `k` rows are acceptable",
)
PROJECTION_BEFORE_TOTAL = DiagnosticKind(
    "W013",
    "this rule drops {column} of `{source}`, so rows that differ only there merge before `{aggregator}` counts them",
    "keep the column in `{name}`; to count each distinct value once, write `{aggregator}[x](x: ...)`",
)

# For a diagnostic about a variable named `null`.
NULL_VARIABLE_HINT = "`null` is an ordinary variable until the program declares a `?` column, as in `type p(x: i32?)`"

# The codes that can disappear once a run supplies its inputs. An error among them is raised only by a run.
INPUT_DEPENDENT = frozenset(
    kind.code for kind in (UNDEFINED_UNDER_NEGATION, UNDEFINED_RELATION, ALWAYS_EMPTY, RANKING_OF_CERTAIN_ROWS)
)
