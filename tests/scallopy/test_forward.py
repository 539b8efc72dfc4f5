"""`scallopy.Module`: input and output mappings, batches and gradients."""

import copy
import pickle

import pytest

import neurodl
import neurodl.scallopy as scallopy

torch = pytest.importorskip("torch")

ADD = "type left(i32), right(i32) rel total(a + b) = left(a) and right(b)"
DIGITS = {"left": range(3), "right": range(3)}


def sample_distributions(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64).softmax(-1).requires_grad_()


def convolve_rows(a, b):
    return torch.stack([sum(a[:, i] * b[:, s - i] for i in range(3) if 0 <= s - i < 3) for s in range(5)], 1)


def create_adder(**options):
    defaults = {"input_mappings": DIGITS, "output_relation": "total", "output_mapping": range(5)}
    return scallopy.Module(program=ADD, **{"provenance": "diffaddmultprob", **defaults, **options})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype))


def test_a_forward_function_from_a_context():
    ctx = scallopy.ScallopContext(provenance="difftopkproofs", k=3)
    for name in DIGITS:
        ctx.add_relation(name, int, input_mapping=scallopy.InputMapping(range(3), disjunctive=True))
    ctx.add_rule("total(a + b) = left(a), right(b)")
    add = ctx.forward_function("total", output_mapping=[(i,) for i in range(5)], dispatch="serial", jit=False)
    a, b = sample_distributions(1, 4, 3), sample_distributions(2, 4, 3)
    assert_close(add(left=a, right=b), convolve_rows(a, b))
    assert torch.autograd.gradcheck(lambda a, b: add(left=a, right=b), (a * 0.9, b * 0.9))
    ctx.add_facts("total", [(None, (0,))])
    assert_close(add(left=a, right=b)[:, 0], [1] * 4)


@pytest.mark.parametrize("provenance", ["difftopkproofs", "diffminmaxprob", "diffnandmultprob2"])
def test_a_network_learns_through_the_rules(provenance):
    add, logits = create_adder(provenance=provenance), torch.zeros(1, 3, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=3)
    for _ in range(20):
        optimizer.zero_grad()
        (-add(left=logits.softmax(1), right=torch.tensor([[0.0, 1, 0]]))[0, 3].log()).backward()
        optimizer.step()
    assert logits.softmax(1)[0, 2] > 0.9


def test_the_shapes_of_results():
    a, b = sample_distributions(3, 2, 3), sample_distributions(4, 2, 3)
    expected = convolve_rows(a, b)
    tuples, values = create_adder(output_mapping=None)(left=a, right=b)
    assert tuples == [(0,), (1,), (2,), (3,), (4,)]
    assert_close(values, expected)
    assert_close(create_adder(output_mapping=(2,))(left=a, right=b), expected[:, 2])
    assert_close(create_adder()(left=a, right=list(b), output_mappings=[4, 9])[:, 0], expected[:, 4])
    results = create_adder(
        output_relation=None, rules=["zero() = total(0)"], output_mappings={"total": [9, 1], "zero": ()}
    )(left=a, right=b)
    assert_close(results["zero"], expected[:, 0])
    assert_close(results["total"], torch.stack([torch.zeros(2), expected[:, 1]], 1))


def test_each_sample_names_its_output():
    module = scallopy.Module(
        program="type seen(i32) rel low(x) = seen(x), x < 2 rel high(x) = seen(x), x > 0",
        input_mappings={"seen": range(3)},
    )
    seen = sample_distributions(5, 2, 3)
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]])
    assert_close(module(seen=seen, output_relations=["low", "high"], output_mappings=range(3)), seen * mask)
    tuples, values = module(seen=seen, output_relations=["low", "high"])
    assert tuples == [(0,), (1,), (2,)]
    assert_close(values, seen * mask)


def test_lists_of_facts_with_disjunctions():
    module = scallopy.ScallopForwardFunction(
        relations={"colour": (int, str), "wanted": str},
        rules=["hit() = colour(_, c), wanted(c)"],
        non_probabilistic=["wanted"],
        facts={"wanted": ["red"]},
        output_relation="hit",
        output_mapping=(),
    )
    p = torch.tensor([0.5, 0.25], requires_grad=True)
    colours = [(p[0], (1, "red")), (p[1], (1, "tan"))]
    actual = module(
        colour=[colours, colours, colours, []],
        wanted=[[("tan",)], ["tan"], [], []],
        disjunctions={"colour": [[[0, 1]], [], [], []]},
    )
    assert_close(actual, [0.75, 0.625, 0.5, 0])
    assert_close(torch.autograd.grad(actual[1], p)[0], [0.75, 0.5])


def test_entities_and_tensors_in_rows():
    module = scallopy.Module(
        program="type Q = Is(i32) | Any() type ask(Q), seen(i32) rel yes() = ask(Is(x)), seen(x)",
        non_probabilistic=["ask"],
        output_mappings={"yes": ()},
    )
    seen = [(0.25, (torch.tensor(3),))]
    assert_close(module(ask=[["Is(3)"], ["Is(4)"]], seen=[seen, seen]), [0.25, 0])


def test_a_batch_adds_to_a_file(tmp_path):
    (tmp_path / "seen.csv").write_text("2\n")
    ctx = scallopy.Context("exact")
    ctx.add_relation("seen", int, input_mapping=range(2), load_csv=tmp_path / "seen.csv")
    assert_close(ctx.forward_function("seen", range(3))(seen=torch.tensor([[0.5, 0.25]])), [[0.5, 0.25, 1]])


def get_retained_tuples(mapping, cells):
    module = scallopy.Module(program="type cell(i32, String)", input_mappings={"cell": mapping})
    return module(cell=torch.tensor([cells]), output_relations="cell")[0]


def test_retain_options_select_cells():
    axes, cells = {0: range(2), 1: ["a", "b", "c"]}, [[0.5, 0.4, 0.1], [0.0, 0.3, 0.0]]
    assert get_retained_tuples(scallopy.Map(axes, retain_k=2), cells) == [(0, "a"), (0, "b")]
    assert get_retained_tuples(scallopy.Map(axes, retain_k=1, sample_dim=1), cells) == [(0, "a"), (1, "b")]
    assert get_retained_tuples(scallopy.Map(axes, retain_threshold=0.2), cells) == [(0, "a"), (0, "b"), (1, "b")]
    sampled = get_retained_tuples(scallopy.Map(axes, retain_k=1, sample_dim=1, sample_strategy="categorical"), cells)
    assert len(sampled) == 2 and sampled[1] == (1, "b")
    assert get_retained_tuples([[(7, "x")], [(8, "y")]], [[0.5], [0.5]]) == [(7, "x"), (8, "y")]
    assert get_retained_tuples((7, "x"), 0.5) == [(7, "x")]
    a = torch.tensor([[0.2, 0.7, 0.1]])
    assert_close(create_adder(retain_topk={"left": 1})(left=a, right=a), [[0, 0.14, 0.49, 0.07, 0]])


@pytest.mark.parametrize(("axis", "expected"), [(None, 0.58), (0, 0.58), (1, 0.7), (-1, 0.7)])
def test_exclusion_along_an_axis(axis, expected):
    mapping = scallopy.InputMapping({0: range(2), 1: range(2)}, disjunctive_dim=axis)
    module = scallopy.Module(program="rel first() = cell(0, _)", input_mappings={"cell": mapping})
    cells = torch.tensor([[[0.3, 0.4], [0.5, 0.5]]])
    assert_close(module(cell=cells, output_relations=["first"], output_mappings=()), [expected])


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: scallopy.InputMapping([[1, 2], [3]]),
        lambda: scallopy.InputMapping([(1, 2), (3,)]),
        lambda: scallopy.InputMapping({1: range(2)}),
        lambda: scallopy.InputMapping(range(2), disjunctive_dim=1),
        lambda: create_adder(output_relation="sum"),
        lambda: create_adder(kk=2),
        lambda: create_adder()(left=torch.rand(2, 4), right=torch.rand(2, 3)),
        lambda: create_adder()(left=torch.rand(2, 3), right=torch.rand(3, 3)),
        lambda: create_adder()(total=torch.rand(2, 5)),
        lambda: create_adder(output_relation=None)(left=torch.rand(2, 3)),
    ],
)
def test_invalid_calls_raise(invalid_call):
    with pytest.raises(neurodl.Error):
        invalid_call()


def test_k_follows_the_mode_and_copies_work():
    add, half = create_adder(provenance="difftopkproofs", train_k=1, test_k=2), torch.tensor([[0.5, 0.5, 0]])
    assert_close(add(left=half, right=half)[:, 1], [0.25])
    for module in (add, copy.deepcopy(add), pickle.loads(pickle.dumps(add))):
        assert_close(module.eval()(left=half, right=half)[:, 1], [0.4375])


def test_a_context_passes_gradients_to_its_tags():
    p, trust = torch.tensor([0.5, 0.25], requires_grad=True), torch.tensor(0.5, requires_grad=True)
    ctx = scallopy.Context("difftopkproofs")
    ctx.add_relation("alarm", int)
    ctx.add_facts("alarm", [(p[0], (1,)), (p[1], (2,))])
    ctx.add_rule("wake() = alarm(_)", tag=trust)
    ctx.run()
    [(tag, row)] = ctx.relation("wake")
    tag.backward()
    assert row == () and p.grad.tolist() == [0.375, 0.25] and trust.grad == 0.625
    assert_close(ctx.forward_function("wake", ())(alarm=[[], [(None, (3,))]]), [0.3125, 0.5])


class Sums(scallopy.ScallopProvenance):
    zero, one, add, mult = (lambda _: torch.tensor(0.0)), (lambda _: torch.tensor(1.0)), torch.add, torch.mul


def test_a_custom_provenance_over_tensors():
    a, b = sample_distributions(6, 2, 3), sample_distributions(7, 2, 3)
    actual = create_adder(provenance="custom", custom_provenance=Sums())(left=a, right=b)
    assert_close(actual, convolve_rows(a, b))
    assert_close(torch.autograd.grad(actual[0, 0], a)[0][0, 0], b[0, 0])


def test_proofs_come_with_the_result():
    a = torch.tensor([[0.5, 0.25, 0.25]])
    values, proofs = create_adder(provenance="difftopkproofsdebug")(left=a, right=a)
    assert values.shape == (1, 5)
    assert sorted(proofs[0][0][0]) == [(True, "left", (0,)), (True, "right", (0,))]


def test_proofs_use_the_supplied_fact_ids():
    samples = [[((torch.tensor(0.5), first_id), (0,)), ((0.25, first_id + 1), (1,))] for first_id in (1, 5)]
    _, proofs = create_adder(provenance="difftopkproofsdebug")(left=samples, right=[[(None, (0,))]] * 2)
    assert [sample_proofs[:2] for sample_proofs in proofs] == [[[[(True, n)]], [[(True, n + 1)]]] for n in (1, 5)]


def test_out_of_range_probabilities_are_clamped():
    with pytest.warns(UserWarning, match="clamped"):
        actual = create_adder()(left=torch.tensor([[-1.5, 0.5, 2]]), right=torch.tensor([[1.0, 0, 0]]))
    assert_close(actual, [[0, 0.5, 1, 0, 0]])


def test_process_tensor_lists_the_retained_facts():
    mapping, cells = scallopy.InputMapping(range(3), retain_k=1), torch.tensor([0.25, 0.5, 0.25])
    assert (mapping.kind, mapping.shape, mapping.is_singleton) == ("list", (3,), True)
    assert mapping.process_tensor(cells) == [(0.5, (1,))]
    assert mapping.process_tensor(cells.expand(2, 3)) == [[(0.5, (1,))]] * 2


def test_a_star_import_has_the_module():
    names = {}
    exec("from neurodl.scallopy import *", names)
    assert names["Module"] is scallopy.Module and names["usize"] is scallopy.usize


@pytest.mark.parametrize("provenance", ["unit", "difftopkproofs"])
def test_tensors_as_values(provenance):
    @scallopy.foreign_function
    def double_vector(vector: torch.Tensor) -> scallopy.Tensor:
        return vector.mul(2)

    ctx = scallopy.Context(provenance)
    ctx.register_foreign_function(double_vector)
    ctx.add_relation("point", (int, scallopy.Tensor))
    ctx.add_facts("point", [(1, torch.tensor([1.0, 3.0]))])
    ctx.add_rule("far($double_vector(v)) = point(_, v)")
    ctx.run()
    [actual] = ctx.relation("far")
    assert_close((actual if provenance == "unit" else actual[1])[0], [2, 6])


def test_context_of_a_module_creates_forward_functions():
    module = scallopy.Module("type a(i32)\nrel b(x + 1) = a(x)", input_mappings={"a": range(2)}, output_relation="a")
    function = module.ctx.forward_function("b", range(3))
    assert function(a=torch.tensor([[0.25, 0.5]])).tolist() == [[0, 0.25, 0.5]]
