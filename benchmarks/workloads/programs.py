"""The Datalog workloads, each as rules and as the equivalent SQL."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.workloads import inputs


class Workload(NamedTuple):
    """A program that derives `result`. Engines report its size and the sum of its last column.

    `rules` are neurodl's, one a line, with one-letter variables; the other Datalog engines get them
    translated. `peer_rules` has the rules of a peer whose users would write others, or None if it cannot
    express the workload. `sql` is the `WITH` clause that defines `result`; columns are `c0`, `c1`, ...
    """

    name: str
    dataset: inputs.Dataset
    derived: Mapping[str, str]
    rules: str
    sql: str
    peer_rules: Mapping[str, str | None] = {}
    # Whether DuckDB plans it well only from tables, whose sizes it knows.
    needs_tables: bool = False


CLOSURE_STEPS = {
    "left": "result(x, y), edge(y, z)",
    "right": "edge(x, y), result(y, z)",
    "nonlinear": "result(x, y), result(y, z)",
}
CLOSURES = [
    Workload(
        f"closure-{form}-{graph.name}",
        graph,
        {"result": "ii"},
        f"result(x, y) :- edge(x, y)\nresult(x, z) :- {step}",
        """RECURSIVE result(c0, c1) AS (
            FROM edge UNION SELECT r.c0, e.c1 FROM result r JOIN edge e ON r.c1 = e.c0)""",
    )
    for graph in [inputs.DENSE, inputs.SCATTERED, inputs.SPARSE, inputs.CHAIN, inputs.FACEBOOK, inputs.ROADS]
    for form, step in CLOSURE_STEPS.items()
]

SAME_GENERATION = Workload(
    "same-generation",
    inputs.TREE,
    {"result": "ii"},
    """result(x, y) :- parent(x, p), parent(y, p), x != y
    result(x, y) :- parent(x, a), result(a, b), parent(y, b)""",
    """RECURSIVE result(c0, c1) AS (
        SELECT a.c0, b.c0 FROM parent a JOIN parent b ON a.c1 = b.c1 AND a.c0 != b.c0
        UNION SELECT a.c0, b.c0 FROM result r JOIN parent a ON a.c1 = r.c0 JOIN parent b ON b.c1 = r.c1)""",
)


def format_semi_naive_sql(*selects: str) -> str:
    """Return semi-naive SQL for rules with two recursive atoms, each of which reads the delta in turn."""
    sides = [("found", "recurring.found"), ("recurring.found", "found")]
    return " UNION ALL ".join(select.format(*side) for select in selects for side in sides)


POINTS_TO = [
    Workload(
        f"andersen-{source.name}",
        source,
        {"result": "ii"},
        """result(y, x) :- address(y, x)
        result(y, x) :- assign(y, z), result(z, x)
        result(y, w) :- load(y, x), result(x, z), result(z, w)
        result(z, w) :- store(y, x), result(y, z), result(x, w)""",
        """RECURSIVE found(c0, c1) AS (FROM address UNION (
            SELECT a.c0, p.c1 FROM assign a JOIN found p ON a.c1 = p.c0 UNION ALL """
        + format_semi_naive_sql(
            "SELECT l.c0, q.c1 FROM load l JOIN {} p ON l.c1 = p.c0 JOIN {} q ON p.c1 = q.c0",
            "SELECT p.c1, q.c1 FROM store s JOIN {} p ON s.c0 = p.c0 JOIN {} q ON s.c1 = q.c0",
        )
        + ")), result AS (FROM found)",
    )
    for source in [inputs.ONE_MODULE, inputs.SMALL_MODULES]
]

GALEN = Workload(
    "galen",
    inputs.GALEN,
    {"below": "ss", "link": "sss", "result": "ss"},
    """below(c, c) :- named(c)
    below(c, c) :- link(_, _, c)
    below(c, e) :- below(c, d), told(d, e)
    below(c, a) :- below(c, i), conjunction(i, a, _)
    below(c, b) :- below(c, i), conjunction(i, _, b)
    below(c, i) :- below(c, a), below(c, b), conjunction(i, a, b), premise(i)
    below(e, y) :- link(e, r, c), below(c, d), role(r, s), restriction(y, s, d), premise(y)
    link(e, r, c) :- below(e, y), restriction(y, r, c)
    result(a, b) :- below(a, b), named(a), named(b)""",
    """RECURSIVE implied AS MATERIALIZED (
        FROM told UNION SELECT c0, c1 FROM conjunction UNION SELECT c0, c2 FROM conjunction),
    meet AS MATERIALIZED (FROM conjunction SEMI JOIN premise USING (c0)),
    lifted AS MATERIALIZED (
        SELECT x.c0, r.c0 AS c1, x.c2 FROM restriction x SEMI JOIN premise USING (c0)
        JOIN role r ON r.c1 = x.c1),
    found(c0, c1) AS (SELECT c0, c0 FROM named UNION (
        SELECT x.c2, x.c2 FROM found f JOIN restriction x ON f.c1 = x.c0 UNION ALL
        SELECT f.c0, i.c1 FROM found f JOIN implied i ON f.c1 = i.c0 UNION ALL """
    + format_semi_naive_sql(
        "SELECT a.c0, m.c0 FROM {} a JOIN meet m ON a.c1 = m.c1 JOIN {} b ON b.c0 = a.c0 AND b.c1 = m.c2",
        """SELECT a.c0, l.c0 FROM {} a JOIN restriction x ON a.c1 = x.c0 JOIN {} b ON b.c0 = x.c2
        JOIN lifted l ON l.c1 = x.c1 AND l.c2 = b.c1""",
    )
    + ")), result AS (FROM found WHERE c0 IN (FROM named) AND c1 IN (FROM named))",
)

TRIANGLES = Workload(
    "triangles",
    inputs.SKEWED,
    {"result": "iii"},
    "result(a, b, c) :- edge(a, b), edge(b, c), edge(a, c)",
    """result(c0, c1, c2) AS (
        SELECT x.c0, x.c1, y.c1 FROM edge x JOIN edge y ON x.c1 = y.c0
        JOIN edge z ON z.c0 = x.c0 AND z.c1 = y.c1)""",
)

# Nemo and clingo would list every walk, and these graphs have cycles.
SHORTEST_PATHS = Workload(
    "shortest-paths",
    inputs.WEIGHTED,
    {"walk": "ii", "result": "ii"},
    """walk(y, w) :- edge(0, y, w)
    walk(y, d + w) :- walk(x, d), edge(x, y, w)
    result(y, m) :- m := min(d: walk(y, d))""",
    """RECURSIVE result(c0, c1) USING KEY (c0) AS (
        SELECT c1, c2 FROM edge WHERE c0 = 0 UNION ALL
        SELECT e.c1, min(r.c1 + e.c2) FROM result r JOIN edge e ON r.c0 = e.c0
        LEFT JOIN recurring.result known ON known.c0 = e.c1
        WHERE known.c1 IS NULL OR r.c1 + e.c2 < known.c1 GROUP BY e.c1)""",
    {
        "nemo": None,
        "clingo": None,
        "souffle": """result(y, w) :- edge(0, y, w)
        result(y, d + w) :- result(x, d), edge(x, y, w)
        result(y, d) <= result(y, m) :- m < d""",
    },
)

ALL_SHORTEST_PATHS = Workload(
    "all-shortest-paths",
    inputs.SMALL_WEIGHTED,
    {"walk": "iii", "result": "iii"},
    """walk(x, y, w) :- edge(x, y, w)
    walk(x, z, d + w) :- walk(x, y, d), edge(y, z, w)
    result(x, y, m) :- m := min(d: walk(x, y, d))""",
    """RECURSIVE result(c0, c1, c2) USING KEY (c0, c1) AS (
        FROM edge UNION ALL
        SELECT r.c0, e.c1, min(r.c2 + e.c2) FROM result r JOIN edge e ON r.c1 = e.c0
        LEFT JOIN recurring.result known ON known.c0 = r.c0 AND known.c1 = e.c1
        WHERE known.c2 IS NULL OR r.c2 + e.c2 < known.c2 GROUP BY r.c0, e.c1)""",
    {
        "nemo": None,
        "clingo": None,
        "souffle": """result(x, y, w) :- edge(x, y, w)
        result(x, z, d + w) :- result(x, y, d), edge(y, z, w)
        result(x, y, d) <= result(x, y, m) :- m < d""",
    },
)

FROM_ZERO = "result(y) :- edge(0, y)\nresult(z) :- result(y), edge(y, z)"
FROM_ZERO_SQL = """RECURSIVE result(c0) AS (
    SELECT c1 FROM edge WHERE c0 = 0 UNION SELECT e.c1 FROM result r JOIN edge e ON r.c0 = e.c0)"""

# The peers get the constant pushed into the recursion by hand.
REACHABILITY = Workload(
    "reachability",
    inputs.ROOTED,
    {"path": "ii", "result": "i"},
    """path(x, y) :- edge(x, y)
    path(x, z) :- path(x, y), edge(y, z)
    result(y) :- path(0, y)""",
    FROM_ZERO_SQL,
    dict.fromkeys(["nemo", "clingo", "souffle"], FROM_ZERO),
)

TINY_DELTAS = Workload("tiny-deltas", inputs.LONG_CHAIN, {"result": "i"}, FROM_ZERO, FROM_ZERO_SQL)

DEPTHS = Workload(
    "depths",
    inputs.LONG_CHAIN,
    {"result": "ii"},
    "result(y, x) :- edge(x, y), x < 1\nresult(z, d + 1) :- result(y, d), edge(y, z)",
    """RECURSIVE result(c0, c1) AS (
        SELECT c1, c0 FROM edge WHERE c0 < 1 UNION SELECT e.c1, r.c1 + 1 FROM result r JOIN edge e ON r.c0 = e.c0)""",
)

BAND_JOIN = Workload(
    "band-join",
    inputs.VISITS,
    {"result": "ii"},
    "result(v, p) :- visit(v, t), period(p, a, b), a <= t, t < b",
    "result(c0, c1) AS (SELECT v.c0, p.c0 FROM visit v JOIN period p ON p.c1 <= v.c1 AND v.c1 < p.c2)",
    needs_tables=True,
)

JOIN = Workload(
    "join",
    inputs.SALES,
    {"result": "isi"},
    "result(i, r, a) :- sale(i, c, a), customer(c, r)",
    "result(c0, c1, c2) AS (SELECT s.c0, c.c1, s.c2 FROM sale s JOIN customer c ON s.c1 = c.c0)",
)

ANTI_JOIN = Workload(
    "anti-join",
    inputs.SALES,
    {"result": "ii"},
    "result(i, a) :- sale(i, c, a), not blocked(c)",
    "result(c0, c1) AS (SELECT s.c0, s.c2 FROM sale s ANTI JOIN blocked b ON s.c1 = b.c0)",
)

GROUP_BY = Workload(
    "group-by",
    inputs.SALES,
    {"result": "si"},
    "result(c, t) :- t := sum(a: sale(_, c, a))",
    "result(c0, c1) AS (SELECT c1, sum(c2) FROM sale GROUP BY c1)",
    {
        "nemo": "result(c, #sum(a, i)) :- sale(i, c, a)",
        "clingo": "result(c, t) :- sale(_, c, _), t = #sum { a, i : sale(i, c, a) }",
        "souffle": "result(c, t) :- sale(_, c, _), t = sum a : { sale(_, c, a) }",
    },
)

KEPT = "kept(r, i, a) :- sale(i, c, a), customer(c, r), not blocked(c)\n"
JOIN_AND_GROUP = Workload(
    "join-and-group",
    inputs.SALES,
    {"kept": "sii", "result": "si"},
    KEPT + "result(r, t) :- t := sum(a: kept(r, _, a))",
    """result(c0, c1) AS (
        SELECT c.c1, sum(s.c2) FROM sale s JOIN customer c ON s.c1 = c.c0
        ANTI JOIN blocked b ON s.c1 = b.c0 GROUP BY c.c1)""",
    {
        "nemo": KEPT + "result(r, #sum(a, i)) :- kept(r, i, a)",
        "clingo": KEPT + "result(r, t) :- customer(_, r), t = #sum { a, i : kept(r, i, a) }, t > 0",
        "souffle": KEPT + "result(r, t) :- customer(_, r), t = sum a : { kept(r, _, a) }, t > 0",
    },
)

WORKLOADS = {
    workload.name: workload
    for workload in [
        *CLOSURES,
        SAME_GENERATION,
        *POINTS_TO,
        GALEN,
        TRIANGLES,
        SHORTEST_PATHS,
        ALL_SHORTEST_PATHS,
        REACHABILITY,
        TINY_DELTAS,
        DEPTHS,
        JOIN,
        BAND_JOIN,
        ANTI_JOIN,
        GROUP_BY,
        JOIN_AND_GROUP,
    ]
}
