"""A generator of random rule bodies. Each literal uses only variables that earlier literals have bound."""

import itertools

from tests.oracle.tree import Aggregate, And, Atom, Call, Implies, Not, Or, Range, Var

SET_AGGREGATORS = ["count", "sum", "prod", "avg", "min", "max", "argmin", "argmax", "exists", "forall"]
ORDERED_AGGREGATORS = ["string_join", "enumerate", "sort"]


class BodyBuilder:
    """`generator` is the `ProgramGenerator`. `lower` holds the relations that may be negated or aggregated."""

    def __init__(self, generator, lower, counter=None):
        self.generator = generator
        self.rng = generator.rng
        self.lower = lower
        self.counter = counter or itertools.count()
        self.literals = []
        self.types = {}
        # Variables that may hold values which no relation stores, and could therefore make a recursion infinite.
        self.computed = set()

    def flip_coin(self, probability):
        return self.rng.random() < probability

    def create_nested(self, types=()):
        body = BodyBuilder(self.generator, self.lower, self.counter)
        body.types.update(types)
        return body

    def to_formula(self):
        return And(tuple(self.literals))

    def create_variable(self, type_, computed=False):
        var = Var(f"v{next(self.counter)}")
        self.types[var] = type_
        if computed:
            self.computed.add(var)
        return var

    def create_wildcard(self):
        return Var(f"_{next(self.counter)}")

    def get_variables(self, type_):
        return [var for var, variable_type in self.types.items() if variable_type is type_]

    def pick_small_constant(self, type_):
        """Return a constant that fits every integer type that might be inferred for it."""
        return self.rng.randint(self.generator.min_constant, 4) if type_ is int else self.generator.pick_constant(type_)

    def pick_bound_term(self, type_):
        choices = self.get_variables(type_)
        return self.rng.choice(choices) if choices and self.flip_coin(0.85) else self.pick_small_constant(type_)

    def generate_expression(self, type_, depth=2, can_fail=True):
        if depth == 0 or self.flip_coin(0.2):
            return self.pick_bound_term(type_)
        # The oracle does not model which failures a null operand suppresses.
        can_fail &= not self.generator.nulls
        if self.generator.nulls and self.flip_coin(0.35):
            return Call("$coalesce", tuple(self.generate_expression(type_, depth - 1) for _ in range(2)))
        if type_ is bool:
            return self.generate_comparison(depth - 1, can_fail)
        left, right = (self.generate_expression(type_, self.rng.randrange(depth), can_fail) for _ in range(2))
        forms = [Call("+", (left, right))] * 3 + [Call("if", (self.generate_comparison(0), left, right))]
        if type_ is str:
            forms += [Call("$string_upper", (left,)), Call("as String", (self.pick_bound_term(int),))]
        else:
            forms += [Call(op, (left, right)) for op in ["-", "*", "$min", "$max"]] + [Call("$abs", (left,))]
        if type_ is int:
            forms.append(Call("/", (left, right if can_fail else 3)))
            forms.append(Call("$try", (Call("%", (left, right)), 1)) if can_fail else Call("%", (left, 3)))
            forms.append(self.cast_to_integer(Call("$string_length", (self.pick_bound_term(str),))))
        return self.rng.choice(forms)

    def cast_to_integer(self, size):
        return Call(f"as {self.generator.integer}", (size,))

    def generate_comparison(self, depth=1, can_fail=True):
        type_ = self.rng.choice(list(self.types.values()) or [int])
        if self.generator.nulls and self.flip_coin(0.3):
            return Call(self.rng.choice(["==", "==", "!="]), (self.pick_bound_term(type_), None))
        if self.flip_coin(0.1):
            elements = [self.pick_small_constant(type_) for _ in range(self.rng.randint(1, 3))]
            terms = self.pick_bound_term(type_), *elements, *[self.pick_bound_term(type_)] * self.flip_coin(0.3)
            return Call(self.rng.choice(["in", "not in"]), terms)
        ordered = ["<", "<=", ">", ">="] if type_ is not bool else []
        other = self.generate_expression(type_, depth, can_fail) if self.flip_coin(0.4) else self.pick_bound_term(type_)
        return Call(self.rng.choice(["==", "!=", "!=", *ordered]), (self.pick_bound_term(type_), other))

    def generate_bound_argument(self, type_):
        """Return an argument that binds no variable."""
        if type_ is int and self.flip_coin(0.12):
            return self.generate_expression(int, 1, can_fail=False)
        return self.pick_bound_term(type_) if self.get_variables(type_) else self.generator.pick_constant(type_)

    def generate_solvable_argument(self):
        offset, var = self.pick_bound_term(int), self.create_variable(int, computed=True)
        return Call(self.rng.choice("+-"), tuple(self.rng.sample([var, offset], 2)))

    def add_atom(self, relation):
        args = [self.generate_bound_argument(type_) for type_ in relation.types[: relation.bound]]
        join_probability = 0.45 if self.literals else 0.08
        for type_ in relation.types[relation.bound :]:
            if len(args) in relation.nullable_indices and self.flip_coin(0.07):
                args.append(None)
            elif self.get_variables(type_) and self.flip_coin(join_probability):
                args.append(self.generate_bound_argument(type_))
            elif self.flip_coin(0.07):
                args.append(self.generator.pick_constant(type_))
            elif self.flip_coin(0.15):
                args.append(self.create_wildcard())
            else:
                args.append(
                    self.generate_solvable_argument()
                    if type_ is int and self.flip_coin(0.07)
                    else self.create_variable(type_)
                )
        self.literals.append(Atom(relation.name, tuple(args)))

    def generate_test_atom(self, relation):
        args = [
            self.create_wildcard()
            if index >= relation.bound and self.flip_coin(0.25)
            else self.generate_bound_argument(type_)
            for index, type_ in enumerate(relation.types)
        ]
        return Atom(relation.name, tuple(args))

    def generate_test(self, relations, can_fail=True):
        """Return a formula that binds no named variable."""
        if self.flip_coin(0.05):
            sides = tuple(self.generate_comparison(can_fail=can_fail) for _ in range(2))
            return Call("==", (Call(self.rng.choice(["&&", "||"]), sides), self.flip_coin(0.5)))
        if self.flip_coin(0.4):
            return self.generate_comparison(can_fail=can_fail)
        if self.generator.negation and self.flip_coin(0.6):
            return Not(self.generate_test_atom(self.rng.choice(self.lower)))
        return self.generate_test_atom(self.rng.choice(relations))

    def add_alternatives(self, relations):
        """Add a disjunction of two tests, or of two atoms that bind one new variable."""
        type_ = self.rng.choice(list(self.types.values()) or [int])
        sources = [relation for relation in relations if type_ in relation.types[relation.bound :]]
        if not sources or self.flip_coin(0.5):
            self.literals.append(
                Or((self.generate_test(relations), And((self.generate_test(relations), self.generate_test(relations)))))
            )
            return
        chosen = [(relation, self.generate_test_atom(relation)) for relation in self.rng.choices(sources, k=2)]
        var, branches = self.create_variable(type_), []
        for relation, atom in chosen:
            index = relation.types.index(type_, relation.bound)
            branches.append(Atom(atom.relation, (*atom.args[:index], var, *atom.args[index + 1 :])))
        self.literals.append(Or(tuple(branches)))

    def add_extras(self, relations, rate, alternatives=True):
        if self.flip_coin(rate / 2):
            type_ = self.rng.choice([int, int, str, *self.types.values()])
            expression = self.generate_expression(type_)
            self.literals.append(Call("==", (self.create_variable(type_, computed=True), expression)))
        if self.flip_coin(rate / 4):
            low = self.pick_bound_term(int)
            high = Call("+", (low, self.rng.randint(1, 3)))
            self.literals.append(Range(self.create_variable(int, computed=True), low, high))
        if alternatives and self.flip_coin(rate / 2):
            self.add_alternatives(relations)
        while self.flip_coin(rate):
            self.literals.append(self.generate_test(relations))

    def add_equation(self, relation):
        """Add an atom that only an equation connects to the earlier literals. The equation may use aliases."""
        other = self.create_nested()
        other.add_atom(relation)
        sides = [body.generate_expression(int, 1) for body in (self, other)]
        self.literals += other.literals
        self.types.update(other.types)
        self.computed |= other.computed
        for index, side in enumerate(sides):
            if self.flip_coin(0.5):
                sides[index] = self.create_variable(int, computed=True)
                self.literals.append(Call("==", (sides[index], side)))
        self.literals.append(Call("==", tuple(sides)))

    def add_aggregate(self, nest=True):
        op = self.rng.choice(SET_AGGREGATORS + ORDERED_AGGREGATORS * (not self.generator.uncertain))
        inner, where = self.create_nested(), None
        if self.flip_coin(0.3):
            inner.add_atom(self.rng.choice(self.lower))
            where = inner.literals[0] if inner.types else None
        keys = dict(inner.types)
        inner.add_atom(self.rng.choice([relation for relation in self.lower if relation.types]))
        if self.flip_coin(0.3):
            inner.add_atom(self.rng.choice(self.lower))
        if nest and not where and self.flip_coin(0.1):
            inner.add_aggregate(nest=False)
        takes_bindings = op in ("sum", "prod", "avg")
        inner.add_extras(self.lower, 0.25, alternatives=not takes_bindings)

        free = [var for var in inner.types if var not in keys]
        self.rng.shuffle(free)
        allowed_types = [int] if takes_bindings else [str] if op == "string_join" else [int, str, float, bool]
        variables = [var for var in free if inner.types[var] in allowed_types]
        single = takes_bindings or op == "string_join" or self.flip_coin(0.7)
        variables = variables[: 1 if single else 2]
        free = [var for var in free if var not in variables]
        takes_args = op not in ("count", "exists", "forall", "enumerate")
        args = [free.pop()] if free and takes_args and (op.startswith("arg") or self.flip_coin(0.4)) else []
        if not variables or (op.startswith("arg") and not args):
            return
        body = And(tuple(inner.literals[1:])) if where else inner.to_formula()
        if op == "forall":
            tests = [inner.generate_test(self.lower, can_fail=False) for _ in range(self.rng.randint(1, 2))]
            body = Implies(body, self.rng.choice([And, Or])(tuple(tests)))
        if not where:
            keys = {var: inner.types[var] for var in free if self.flip_coin(0.6)}

        arg_types, var_types = ([inner.types[var] for var in group] for group in (args, variables))
        if op in ("min", "max", "enumerate", "sort"):
            result_types = arg_types + var_types
        else:
            result_types = {"count": [], "exists": [bool], "forall": [bool]}.get(op, var_types)
            result_types = arg_types if op.startswith("arg") else result_types
        size = [Var(f"n{next(self.counter)}")] if op in ("count", "enumerate", "sort") else []
        joins = [(var, self.pick_bound_term(type_)) for var, type_ in keys.items() if self.get_variables(type_)]
        results = size + [self.create_variable(type_) for type_ in result_types]
        self.literals.append(Aggregate(tuple(results), op, tuple(args), tuple(variables), body, where))
        self.literals += [Call("==", (self.create_variable(int), self.cast_to_integer(var))) for var in size]
        # A mean is an integer only if the program's types require one.
        self.literals += [Call("==", (mean, self.cast_to_integer(mean))) for mean in results if op == "avg"]
        self.literals += [Call("==", pair) for pair in joins if self.flip_coin(0.5)]
        self.types.update(keys)

    def generate_head(self, relation, recursive, start=()):
        """Return a head that prefers distinct variables. In a recursion, add bounds on computed values."""
        args = list(start)
        for index, type_ in enumerate(relation.types[len(args) :], len(args)):
            unused = [var for var in self.get_variables(type_) if var not in args]
            arg = self.rng.choice(unused[-4:]) if unused and self.flip_coin(0.9) else self.pick_bound_term(type_)
            if index >= relation.bound and self.flip_coin(0.15):
                arg = self.generate_expression(type_)
            if recursive and (isinstance(arg, Call) or arg in self.computed):
                if type_ is int:
                    self.literals += [Call(">=", (arg, self.generator.min_constant)), Call("<", (arg, 9))]
                elif type_ is str:
                    self.literals.append(Call("<", (Call("$string_length", (arg,)), 3)))
                elif type_ is float:
                    arg = self.pick_small_constant(float)
            args.append(None if index in relation.nullable_indices and self.flip_coin(0.08) else arg)
        return Atom(relation.name, tuple(args))
