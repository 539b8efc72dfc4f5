"""Seeded random programs that are well typed, safe, stratified and finite."""

import random

from tests.oracle.bodies import BodyBuilder
from tests.oracle.tree import (
    Aggregate,
    And,
    Atom,
    Call,
    Facts,
    OracleOnlyBound,
    Program,
    Range,
    Relation,
    Rule,
    Var,
    get_integer_range,
)

# Rules that the planner treats specially, as "head atom atom...". An upper-case letter is a relation of the current
# stratum, and a lower-case letter is an earlier relation. The next two letters are its variables.
RULE_SHAPES = [
    "Rxz Rxy eyz",
    "Rxz exy Ryz",
    "Rxz Rxy Ryz",
    "Rxz Sxy eyz",
    "Rxz exy Syz",
    "Rxz Rxy Syz",
    "Rzx Rxy eyz",
    "Ryx Rxy",
    "Rxx Rxy",
    "Rxy exa Rab fyb",
    "Rxw exy Ryz Rzw",
    "Rzw eyx Ryz Rxw",
    "Rxz Rxa Rxb eaz fbz",
    "Rxz Rxy eyz fxz",
    "Rxz Rxy Ryz Rzx",
    "Rxy exy fyz gxz",
    "Rxz exy fyz gzw ewx",
]
TAGS = [0.1, 0.25, 0.3, 0.45, 0.5, 0.6, 0.75, 0.9]


class ProgramGenerator:
    def __init__(self, seed, uncertain, negation, nulls):
        self.rng = rng = random.Random(seed)
        self.uncertain = uncertain
        self.negation = negation
        self.nulls = nulls
        self.integer = rng.choice(["i32"] * 4 + ["i64"] * 4 + ["i16", "u8", "u32", "usize", "i128"])
        limits = get_integer_range(self.integer)
        self.min_constant = max(limits.start, -2)
        size = rng.randint(2, 4) if uncertain else rng.choice([3, 4, 5, 6, 8, 12])
        integers = list(range(size))
        if self.flip_coin(0.3):
            integers = [number + self.min_constant for number in integers]
        elif self.flip_coin(0.3):
            extreme_values = [
                limits.start,
                limits.stop - 1,
                limits.stop // 2,
                limits.start // 1000,
                limits.stop // 1000,
            ]
            integers[1::2] = rng.choices(extreme_values, k=size // 2)
        self.domains = {
            int: integers,
            str: rng.sample(["", "a", "A", "b", "ab", "é", "0", "1", "10", "z", "猫", "a b"], size),
            float: rng.sample([-2.5, -1.0, 0.0, 0.5, 1.0, 2.0, 1024.25], min(size, 4)),
            bool: [False, True],
        }
        self.node_type = rng.choice([int, int, int, str])
        self.relations, self.facts, self.strata = [], [], []
        # Relations that no later rule or query may use.
        self.private = []

    def flip_coin(self, probability):
        return self.rng.random() < probability

    def pick_constant(self, type_):
        return self.rng.choice(self.domains[type_])

    def generate_row(self, relation):
        return tuple(
            None if index in relation.nullable_indices and self.flip_coin(0.3) else self.pick_constant(type_)
            for index, type_ in enumerate(relation.types)
        )

    def declare_relation(self, types=None, bound=0, allows_nulls=True):
        if types is None:
            arity = self.rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4])
            types = self.rng.choices([self.node_type] * 8 + [int] * 4 + [str, str, float, bool], k=arity)
        name = f"r{len(self.relations) + len(self.private)}"
        # The first relation has a nullable column, so that `null` is a literal.
        candidates = range(bound, len(types)) if self.nulls and allows_nulls else ()
        nullable_indices = frozenset(index for index in candidates if (name, index) == ("r0", 1) or self.flip_coin(0.6))
        self.relations.append(Relation(name, tuple(types), min(bound, len(types)), nullable_indices))
        return self.relations[-1]

    def add_rows(self, relation, count):
        self.facts.append(Facts(relation.name, tuple((None, self.generate_row(relation)) for _ in range(count))))

    def add_events(self, relation):
        if self.flip_coin(0.6):
            rows = [(self.rng.choice(TAGS), self.generate_row(relation)) for _ in range(self.rng.randint(1, 2))]
            self.facts.append(Facts(relation.name, tuple(rows)))
            return
        groups = [(0.5, 0.5), (0.25, 0.6), (0.1, 0.3, 0.6), (0.3, 0.25, 0.1)]
        tags = self.rng.choice(groups + [(0.3, None), (0.6, None, None)] * self.negation)
        self.facts.append(
            Facts(relation.name, tuple((tag, self.generate_row(relation)) for tag in tags), exclusive=True)
        )

    def add_inputs(self):
        size = len(self.domains[int])
        for types in [[self.node_type] * 2, [self.node_type] * 2, None, None][: self.rng.randint(2, 4)]:
            relation = self.declare_relation(types)
            if not self.flip_coin(0.03):
                self.add_rows(relation, self.rng.randint(1, size if self.uncertain else 2 * size + 2))
        if self.uncertain:
            for relation in self.relations + self.relations[:2] * self.flip_coin(0.2):
                self.add_events(relation)

    def create_rule(self, heads, body):
        tagged = self.uncertain and len(heads) == 1 and self.flip_coin(0.1)
        return Rule(tuple(heads), body.to_formula(), self.rng.choice(TAGS) if tagged else None)

    def generate_free_rule(self, relation, lower, peers):
        """`peers` are the relations of this stratum that the rule may use."""
        body, start = BodyBuilder(self, lower), []
        if relation.bound and relation.types[0] is int and self.flip_coin(0.6):
            start = [body.create_variable(int)]
            body.literals.append(Range(start[0], self.min_constant, 6, as_comparisons=True))
        sources = self.rng.choices(lower + lower[-2:], k=self.rng.choice([1, 1, 2, 2, 3]))
        if peers:
            sources[-1:] = self.rng.choices(peers, k=self.rng.choice([1, 1, 2]))
        aggregates = self.negation and self.flip_coin(0.1 if peers else 0.35)
        for source in [] if aggregates and not peers and self.flip_coin(0.6) else sources:
            body.add_atom(source)
        if aggregates:
            body.add_aggregate()
        if not body.literals:
            body.add_atom(sources[0])
        if self.flip_coin(0.1):
            body.add_equation(self.rng.choice(lower))
        body.add_extras(lower + peers, 0.35)
        heads = [body.generate_head(relation, bool(peers), start)]
        if self.uncertain and self.negation and not relation.bound and self.flip_coin(0.08):
            heads.append(body.generate_head(relation, bool(peers)))
        return self.create_rule(heads, body)

    def add_free_stratum(self):
        lower = list(self.relations)
        recursive = self.flip_coin(0.45)
        count = 2 if recursive and self.flip_coin(0.35) else 1
        relations = [self.declare_relation(bound=self.rng.choice([0] * 8 + [1, 1, 2])) for _ in range(count)]
        rules = []
        for relation in relations:
            if self.flip_coin(0.15):
                self.add_rows(relation, 2)
            for peers in [[]] * self.rng.choice([1, 1, 2]) + [relations] * self.rng.randint(1, 2) * recursive:
                rules.append(self.generate_free_rule(relation, lower, peers))
        self.strata.append(tuple(rules))

    def get_edge_relations(self):
        return [
            candidate
            for candidate in self.relations
            if candidate.types == (self.node_type, self.node_type) and not candidate.bound
        ]

    def add_shaped_stratum(self):
        lower, graphs = list(self.relations), self.get_edge_relations()
        relations = [self.declare_relation([self.node_type] * 2) for _ in range(self.rng.choice([1, 1, 2]))]
        shared = {letter: self.rng.choice(graphs) for letter in "efg"}
        rules = []
        for relation, other in zip(relations, reversed(relations), strict=True):
            if self.flip_coin(0.1):
                self.add_rows(relation, 2)
            if self.uncertain and self.flip_coin(0.1):
                self.add_events(relation)
            start = self.rng.choice(["Rxy exy"] * 4 + ["Rxy fxy", "Rxx exy", "Rxy exp eyp"])
            for shape in [start, *self.rng.choices(RULE_SHAPES[:3] * 2 + RULE_SHAPES, k=self.rng.choice([1, 1, 2]))]:
                names = {**shared, "R": relation, "S": other}
                head, *atoms = [Atom(names[name].name, (Var(a), Var(b))) for name, a, b in shape.split()]
                body = BodyBuilder(self, lower)
                body.literals += atoms
                body.types.update({var: self.node_type for atom in atoms for var in atom.args})
                body.add_extras(lower, 0.15)
                rules.append(self.create_rule([head], body))
        self.strata.append(tuple(rules))

    def add_shortest_paths(self):
        """Add `min` or `max` over a recursion whose steps, guards and payloads may or may not allow subsumption."""
        x, y, z, cost, weight, best, payload, best_payload = map(
            Var, ["x", "y", "z", "cost", "weight", "best", "note", "kept"]
        )
        edge = self.declare_relation([self.node_type, self.node_type, int])
        rows = [
            (self.pick_constant(self.node_type), self.pick_constant(self.node_type), self.rng.randint(0, 4))
            for _ in range(7)
        ]
        op, total = self.rng.choice(["min", "min", "max"]), Call("+", (cost, weight))
        bounded = [Call("$max", (cost, weight)), Call("$min", (cost, weight)), cost, Call("%", (total, 5))]
        others = [Call("-", (12, cost)), Call("*", (cost, weight)), Call("+", (Call("/", (cost, 2)), weight))]
        others += [Call("if", (Call("<", (tested, 2)), cost, total)) for tested in (weight, cost)]
        step = self.rng.choice([total] * 8 + bounded + others)
        # A payload column: its value after the first step, and after each later step.
        count = Call("+", (payload, 1))
        payloads = [(1, count), (weight, payload), (weight, weight), (1, Call("/", (weight, payload)))]
        payloads = [self.rng.choice(payloads)] * self.flip_coin(0.4)
        if (1, count) in payloads:
            step, rows = total, [(*row[:2], row[2] or 4) for row in rows]
        self.facts.append(Facts(edge.name, tuple((None, row) for row in rows)))
        origin = (x,) * self.flip_coin(0.5)
        walk = self.declare_relation(
            [self.node_type] * (1 + len(origin)) + [int] * (1 + len(payloads)), allows_nulls=False
        )
        private = self.flip_coin(0.6)
        guards = [] if step in bounded else [Call("<", (step, 13))]
        # The engine applies subsumption only to certain relations.
        if step is total and op == "min" and not self.uncertain and self.flip_coin(0.6):
            guards = [OracleOnlyBound(Call("<", (step, 29)))]
            private = True
        elif self.flip_coin(0.2):
            guards.append(
                Call(self.rng.choice(["!=", ">", "<="]), (self.rng.choice([cost, *[payload] * len(payloads)]), 2))
            )
        first = Atom(edge.name, (x if origin else rows[0][0], y, weight))
        prefix = Atom(walk.name, (*origin, y, cost, *[payload] * len(payloads)))
        literals = [prefix, Atom(edge.name, (y, z, weight))]
        if origin and not payloads and self.flip_coin(0.5):
            literals = [self.rng.choice([prefix, Atom(edge.name, prefix.args)]), Atom(walk.name, (y, z, weight))]
        self.strata.append(
            (
                Rule((Atom(walk.name, (*origin, y, weight, *(start for start, _ in payloads))),), And((first,))),
                Rule(
                    (Atom(walk.name, (*origin, z, step, *(next_value for _, next_value in payloads))),),
                    And((*literals, *guards)),
                ),
            )
        )
        forms = [((best,), (), (cost,))]
        forms += [((best, best_payload), (), (cost, payload)), ((best_payload, best), (payload,), (cost,))] * len(
            payloads
        )
        results, args, variables = self.rng.choice(forms)
        keys = (*origin, y)[self.flip_coin(0.2) :]
        result = self.declare_relation([self.node_type] * len(keys) + [int] * len(results))
        aggregate = Aggregate(results, op, args, variables, And((prefix,)))
        self.strata.append((Rule((Atom(result.name, (*keys, *results)),), And((aggregate,))),))
        if private:
            self.hide_relation(walk)

    def add_closure(self):
        """Add a left-linear, right-linear or nonlinear closure, perhaps with an accumulator, and rules that read it."""
        x, y, z, left, right = map(Var, ["x", "y", "z", "left", "right"])
        totals = self.rng.choice([[], [], ["$min"], ["$max"], ["+"], ["*"], ["-"]])
        edge = self.declare_relation([self.node_type] * 2 + [int] * len(totals))
        for _ in range(self.rng.randint(2, 4 if self.uncertain else 7)):
            ends = self.pick_constant(self.node_type), self.pick_constant(self.node_type)
            # These accumulators are finite only on an acyclic graph.
            if totals in (["+"], ["*"], ["-"]) and not ends[0] < ends[1]:
                continue
            tag = self.rng.choice(TAGS) if self.uncertain and self.flip_coin(0.5) else None
            self.facts.append(Facts(edge.name, ((tag, (*ends, *[self.rng.randint(1, 3)] * len(totals))),)))
        closure = self.declare_relation(edge.types)
        names = self.rng.choice([(closure, edge), (edge, closure), (closure, closure)])
        halves = [(x, y, *[left] * len(totals)), (y, z, *[right] * len(totals))]
        atoms = [Atom(candidate.name, half) for candidate, half in zip(names, halves, strict=True)]
        base = (y, x, *halves[0][2:]) if self.flip_coin(0.15) and not totals else halves[0]
        head = Atom(closure.name, (x, z, *(Call(op, (left, right)) for op in totals)))
        self.strata.append(
            (Rule((Atom(closure.name, halves[0]),), And((Atom(edge.name, base),))), Rule((head,), And(tuple(atoms))))
        )
        self.add_selection(closure)

    def add_selection(self, source=None):
        """Add rules that filter a relation with no other readers, so that predicate pushdown can apply."""
        source, lower = source or self.relations[-1], list(self.relations)
        relation, rules = self.declare_relation(), []
        for _ in range(self.rng.choice([1, 1, 2])):
            body = BodyBuilder(self, lower)
            if self.negation and source.types and self.flip_coin(0.2):
                body.lower = [source]
                body.add_aggregate()
            if not body.literals:
                body.add_atom(source)
            if self.flip_coin(0.5):
                body.add_atom(self.rng.choice(lower))
            body.literals += [body.generate_comparison() for _ in range(self.rng.choice([0, 1, 1, 2]))]
            rules.append(self.create_rule([body.generate_head(relation, recursive=False)], body))
        self.strata.append(tuple(rules))
        if source not in self.relations[:2]:
            self.hide_relation(source)

    def hide_relation(self, relation):
        self.private.append(relation)
        self.relations.remove(relation)

    def generate_query(self, relation):
        if not relation.bound and (not relation.types or self.flip_coin(0.7)):
            return relation.name
        args = [
            self.pick_constant(type_)
            if index < relation.bound or self.flip_coin(0.45)
            else Var(self.rng.choice([f"_{index}", f"_{index}", f"same_{type_.__name__}"]))
            for index, type_ in enumerate(relation.types)
        ]
        return Atom(relation.name, tuple(args))

    def build_program(self):
        self.add_inputs()
        inputs = len(self.relations)
        # These strata create large relations, which are slow to evaluate in every possible world.
        weight = 1 if self.uncertain else 2
        stratum_builders = (
            [self.add_free_stratum] * 7
            + [self.add_shaped_stratum] * 3
            + [self.add_closure, self.add_selection] * weight
            + [self.add_shortest_paths] * weight * self.negation
        )
        for add_stratum in self.rng.choices(stratum_builders, k=self.rng.randint(1, 2 if self.uncertain else 4)):
            add_stratum()
        query_probability = self.rng.choice([0.5, 1] if self.uncertain else [0, 0.5, 1])
        queried = [
            candidate for candidate in self.relations[inputs:-1] if self.flip_coin(query_probability)
        ] + self.relations[-1:] * 2
        fields = [
            self.relations + self.private,
            self.facts,
            self.strata,
            dict.fromkeys(map(self.generate_query, queried)),
        ]
        return Program(self.integer, *map(tuple, fields))


def generate_program(seed, *, uncertain=False, negation=True, nulls=False):
    """Without `negation` there are no aggregates or untagged members of groups either."""
    return ProgramGenerator(seed, uncertain, negation, nulls).build_program()
