"""Tests of `neurodl.nn.Module`: values, gradients, input forms, approximations and serialization."""

import copy
import io
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import neurodl
from neurodl.nn import PROVENANCES, AnyOf, Module, OneOf, Tagged
from neurodl.nn.grounding.batch_compiler import BatchCompiler

ADDITION = "type a(i32), b(i32)\nrel total(x + y) = a(x) and b(y)"
ROUTES = "type road(i32, i32)\nrel route(x, y) = road(x, y) or (route(x, z) and road(z, y))"


def create_adder(size=4, **options):
    inputs = {"a": OneOf(range(size)), "b": OneOf(range(size))}
    return Module(neurodl.compile(ADDITION), inputs, {"total": range(2 * size - 1)}, **options)


def create_distributions(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).softmax(-1).requires_grad_()


def convolve_rows(a, b):
    return torch.stack(
        [torch.conv1d(x[None], y.flip(0)[None, None], padding=len(y) - 1)[0] for x, y in zip(a, b, strict=True)]
    )


@pytest.fixture
def groundings(monkeypatch):
    calls, original = [], BatchCompiler._ground_samples
    monkeypatch.setattr(BatchCompiler, "_ground_samples", lambda *args: calls.append(1) or original(*args))
    return calls


def test_sum_equals_convolution_and_is_grounded_once(groundings):
    module, a, b = create_adder(), create_distributions(3, 4), create_distributions(3, 4, seed=1)
    assert torch.allclose(module(a=a, b=b), convolve_rows(a, b))
    assert gradcheck(module, (a, b)) and gradgradcheck(module, (a, b))
    assert module(a=a[:1].float(), b=b[:1].float()).dtype == torch.float32
    assert len(groundings) == 1


def test_zero_probability_input_has_gradient():
    a = torch.tensor([[1.0, 0, 0, 0]], requires_grad=True)
    total = create_adder()(a=a, b=torch.tensor([[0, 1.0, 0, 0]]))
    assert total.tolist() == [[0, 1, 0, 0, 0, 0, 0]]
    assert torch.autograd.grad(total[0, 3], a)[0].tolist() == [[0, 0, 1, 0]]


def test_rounding_keeps_outputs_in_unit_interval():
    source = "type digit(i32)\nrel some() = digit(_)\nrel none() = not digit(_)"
    module = Module(source, {"digit": OneOf(range(10))}, {"some": (), "none": ()})
    results = module(digit=create_distributions(500, 10).float())
    assert results["some"].shape == (500,) and results["some"].max() <= 1
    assert results["none"].abs().max() == 0


def test_log_space_avoids_underflow_and_cancellation():
    source = "type fine(i32)\nrel ok() = n := count(i: i in 0..300 and not fine(i)) and n == 0"
    module = Module(source, {"fine": AnyOf(range(300))}, {"ok": ()}, log=True)
    assert module(torch.full((1, 300), -5.0)).item() == pytest.approx(-1500)
    other = Module("type d(i32)\nrel other() = not d(0)", {"d": OneOf(range(3))}, {"other": ()}, log=True)
    logs = torch.tensor([[0.0, -40, -40]]).log_softmax(1)
    assert other(logs).item() == pytest.approx(-40 + math.log(2))


def test_axes_and_aggregates():
    source = "type die(i32, i32)\nrel sixes(n) = n := count(i: die(i, 6))\nrel best(m) = m := max(v: die(_, v))"
    module = Module(source, {"die": OneOf(range(3), range(1, 7))}, {"sixes": range(4), "best": [6, 1, 9]})
    results = module(torch.full((1, 3, 6), 1 / 6))
    assert results["sixes"][0].tolist() == pytest.approx([125 / 216, 75 / 216, 15 / 216, 1 / 216])
    assert results["best"][0].tolist() == pytest.approx([91 / 216, 1 / 216, 0])


def test_per_sample_facts_share_circuits_by_layout(groundings):
    module = Module(ROUTES, outputs={"route(0, _)": [(0, 2)]})
    weights = torch.tensor([[0.5, 0.4], [0.2, 0.1], [0.9, 1.0]], requires_grad=True)
    roads = [
        neurodl.Facts([(0, 1), (1, 2)], weights[0]),
        [(0, 2)],
        Tagged([(weights[1, 0], (0, 2)), (weights[1, 1], (0, 1)), (None, (1, 2))], groups=[[0, 1]]),
        neurodl.Facts([(0, 1), (1, 2)], weights[2]),
        [],
    ]
    actual = module(road=roads)
    assert actual[:, 0].tolist() == pytest.approx([0.2, 1, 0.3, 0.9, 0])
    assert torch.allclose(torch.autograd.grad(actual.sum(), weights)[0], torch.tensor([[0.4, 0.5], [1, 1], [1, 0.9]]))
    module(road=roads[::-1])
    assert len(groundings) == 4


def test_exclusion_by_column_and_untagged_members():
    module = Module("type d(i32, i32)\nrel any(i) = d(i, _)\nrel last() = d(0, 2)", outputs={"any": [0, 1], "last": ()})
    weight = torch.tensor(0.25, requires_grad=True)
    results = module(d=[neurodl.Facts([(0, 0), (1, 0), (0, 2), (1, 1)], [weight, 0.5, None, 0.25], exclusive_by=0)])
    assert results["any"].tolist() == [[1, 0.75]] and results["last"].tolist() == [0.75]
    assert torch.autograd.grad(results["last"], weight)[0] == -1
    with pytest.raises(neurodl.DataError, match="cannot sum above 1"):
        module(d=[neurodl.Facts([(0, 0), (0, 1)], [p, 0.5], exclusive_by=0) for p in (0.5, 0.9)])


def test_unmapped_output_lists_union_of_derived_tuples():
    tuples, values = Module(ROUTES + "\nquery route")(road=[Tagged([(0.5, (3, 4))]), [(1, 2), (2, 3)]])
    assert tuples == [(1, 2), (1, 3), (2, 3), (3, 4)]
    assert values.tolist() == [[0, 0, 0, 0.5], [1, 1, 1, 0]]


@pytest.mark.parametrize(
    "body", ["top<2>(y: b(y))", "unique(y: b(y))", "normalize(y: b(y))", "softmax(y: b(y))", "disjunct(y: b(y))"]
)
def test_marginal_aggregators_are_evaluated_per_sample(body):
    source = f"type a(i32)\nrel b(x) = a(x) and not a(x + 1)\nrel kept(x) = x := {body}\nrel out(x / 2) = kept(x)"
    module, weights = Module(source, {"a": AnyOf(range(4))}, {"out": range(2)}), create_distributions(3, 4)
    for sample_weights, actual in zip(weights.tolist(), module(weights).tolist(), strict=True):
        expected = neurodl.compile(source).run({"a": neurodl.Facts(range(4), sample_weights)})["out"].probabilities()
        assert actual == pytest.approx([expected.get((x,), 0) for x in range(2)])
    assert gradcheck(module, weights, fast_mode=True)


def test_forced_aggregate_omits_zero_probability_rows():
    module = Module("type a(i32)\nrel n(c) = c := count!(x: a(x))", {"a": AnyOf(range(2))}, {"n": range(3)})
    assert module(torch.tensor([[0.5, 0.1], [0, 0.3]])).tolist() == [[0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("provenance", [name for name in PROVENANCES if not name.endswith("debug")])
def test_every_provenance_has_gradients_through_recursion_and_negation(provenance):
    source = ROUTES + "\nrel oneway(x, y) = route(x, y) and not road(y, x)"
    roads, pairs = [(0, 1), (1, 2), (0, 2), (2, 0)], [(0, 2), (1, 0), (2, 2)]
    weights = create_distributions(2, 4)

    def run_module(weights, log=False):
        torch.manual_seed(0)
        return Module(source, {"road": AnyOf(roads)}, {"oneway": pairs}, provenance=provenance, log=log)(weights)

    assert gradcheck(run_module, weights, fast_mode=True)
    assert torch.allclose(run_module(weights.log(), log=True).exp(), run_module(weights))
    for log in (False, True):
        certain = torch.tensor([[1.0, 1, 0, 0]])
        inputs = (certain.log() if log else certain).requires_grad_()
        actual = run_module(inputs, log)
        assert (actual.exp() if log else actual).tolist() == [[1, 0, 0]]
        assert torch.autograd.grad(actual, inputs, torch.ones_like(actual))[0].isfinite().all()


@pytest.mark.parametrize(
    ("provenance", "expected"),
    [
        ("diffminmaxprob", 0.3),
        ("diffaddmultprob", 0.6 * 0.3 + 0.2 * 0.7),
        ("diffmaxmultprob2", 0.6 * 0.3),
        ("diffnandmultprob", 1 - (1 - 0.6 * 0.3) * (1 - 0.2 * 0.7)),
        ("diffnandminprob", 1 - 0.7 * 0.8),
        ("difftopkproofs", 0.6 * 0.3),
    ],
)
def test_approximation_values(provenance, expected):
    total = create_adder(2, provenance=provenance, k=1)(torch.tensor([[0.6, 0.2]]), torch.tensor([[0.7, 0.3]]))
    assert total[0, 1].item() == pytest.approx(expected)


def test_proof_sampling_and_debug_output():
    torch.manual_seed(1)
    a, b = torch.tensor([[0.8, 0.2]]), torch.tensor([[0.5, 0.5]])
    sampled = create_adder(2, provenance="diffsamplekproofs", k=1)(a.expand(150, 2), b.expand(150, 2))[:, 1]
    assert 0.68 < (sampled > 0.25).float().mean() < 0.92
    _, proofs = create_adder(2, provenance="difftopkproofsdebug", k=1)(a, b)
    assert proofs[0][1] == [[(True, "a", (0,)), (True, "b", (1,))]]


APPROXIMATIONS = ["difftopkproofs", "difftopbottomkclauses", "diffminmaxprob", "diffaddmultprob"]


@pytest.mark.parametrize("provenance", APPROXIMATIONS)
def test_approximation_grounds_batch_in_one_execution(provenance, groundings):
    source = ROUTES + "\nrel road = {0.5::(2, 3)}\nrel ends(n) = n := count(y: route(0, y), not road(y, 0))"
    module = Module(source, outputs={"route": None, "ends": range(4)}, provenance=provenance, k=2)
    pairs = [(x, y) for x in range(3) for y in range(3)]
    # With equal probabilities, tie-breaking determines which proofs are kept.
    roads = [neurodl.Facts(pairs[start:], 0.5) for start in (0, 2, 0, 9, 1)]
    actual = module(road=roads)
    assert len(groundings) <= 2
    for sample, sample_facts in enumerate(roads):
        single_result = module(road=[sample_facts])
        assert torch.allclose(actual["ends"][sample], single_result["ends"][0])
        batched_result = dict(zip(actual["route"].tuples, actual["route"].probabilities[sample].tolist(), strict=True))
        expected = dict(
            zip(single_result["route"].tuples, single_result["route"].probabilities[0].tolist(), strict=True)
        )
        assert batched_result == pytest.approx(dict.fromkeys(batched_result, 0) | expected)


def test_cross_product_rewrites_apply_to_stacked_batch():
    positions = range(12)
    digit_atoms = ", ".join(f"d({n}, x{n})" for n in positions)
    source = f"""
        type d(i32, i32)
        rel bonus = {{0}}
        rel all_high() = {", ".join(f"d({n}, x{n}), x{n} > 2" for n in positions)}
        rel total(b + {" + ".join(f"x{n}" for n in positions)}) = bonus(b), {digit_atoms}"""
    outputs = {"all_high": (), "total": [0]}
    module = Module(source, {"d": OneOf(positions, range(10))}, outputs, provenance="difftopkproofs", k=1, timeout=20)
    digits = create_distributions(2, 12, 10)
    actual = module(digits)
    assert torch.allclose(actual["all_high"].log(), digits[..., 3:].amax(2).log().sum(1))
    assert torch.allclose(actual["total"][:, 0].log(), digits[..., 0].log().sum(1))


def test_entities_are_isolated_between_samples():
    source = "type T = Leaf(i32)\nrel made(new Leaf(x)) = seed(x)\nrel seen(x) = case t is Leaf(x)"
    module = Module(source, outputs={"seen": [1, 2]}, provenance="difftopkproofs")
    assert module(seed=[[1], [2]]).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("k", [12, 20])
def test_large_k_gives_exact_value_and_gradient(k):
    a, b = create_distributions(2, k), create_distributions(2, k, seed=1)
    actual, expected = create_adder(k, provenance="difftopkproofs", k=k)(a, b), convolve_rows(a, b)
    assert torch.allclose(actual, expected)
    assert torch.allclose(*(torch.autograd.grad(output.square().sum(), a)[0] for output in (actual, expected)))


@pytest.mark.parametrize("provenance", ["exact", "difftopkproofs"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accumulated_in_float32(provenance, dtype):
    source = "type d(i32)\nrel some() = d(x) and x < 10\nrel none() = not d(_)"
    module = Module(source, {"d": OneOf(range(10))}, {"some": (), "none": ()}, provenance=provenance, k=10)
    digits = create_distributions(50, 10).to(dtype)
    actual = module(digits)
    assert torch.equal(actual["some"], digits.float().sum(1).clamp(max=1).to(dtype)) and actual["none"].min() == 0
    assert create_adder(10)(digits, create_distributions(50, 10).float()).dtype == torch.float32


@pytest.mark.parametrize("provenance", ["exact", "difftopkproofs", "diffnandmultprob"])
def test_higher_derivatives_and_transforms(provenance):
    module = Module(ADDITION, {"a": AnyOf(range(3)), "b": AnyOf(range(3))}, {"total": [2]}, provenance=provenance)
    b = torch.tensor([[0, 0, 1.0]])
    assert torch.func.hessian(lambda a: module(a, a).sum())(b).isfinite().all()
    assert torch.func.jacrev(module)(b, b).flatten().tolist() == [1, 0, 0]


def test_an_empty_batch_and_an_empty_sample():
    actual = create_adder()(create_distributions(0, 4), create_distributions(0, 4))
    assert actual.shape == (0, 7) and actual.requires_grad
    assert Module("rel out(x) = word(x)", outputs={"out": ["a"]})(word=[["a"], []]).tolist() == [[1], [0]]


def test_output_tensor_is_mutable():
    actual = Module(ADDITION, {"a": OneOf(range(2))}, {"a": range(2), "total": [0]})(create_distributions(1, 2))
    assert actual["a"].add_(1).sum().item() == pytest.approx(3)


def test_torch_compile_does_not_trace_grounding():
    a, module = create_distributions(2, 4), create_adder()
    assert torch.allclose(torch.compile(lambda a: module(a, a) * 2, backend="eager")(a), 2 * convolve_rows(a, a))


def test_a_module_is_saved_loaded_copied_and_moved():
    module, a, b = create_adder(), create_distributions(2, 4), create_distributions(2, 4, seed=1)
    with torch.inference_mode():
        expected = module(a.detach(), b.detach())
    assert module(a, b).requires_grad
    stream = io.BytesIO()
    torch.save(module, stream)
    stream.seek(0)
    reloaded = create_adder()
    reloaded.load_state_dict(module.state_dict())
    for other in (torch.load(stream, weights_only=False), copy.deepcopy(module), reloaded, module.to(torch.float64)):
        assert torch.equal(other(a, b), expected)
    assert module(a=[[1]], b=[[2]]).dtype == torch.float64
    assert module.to("meta")(a.to("meta"), b.to("meta")).is_meta


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_adder()(a=create_distributions(2, 4)), "`b` is missing"),
        (lambda: create_adder()(a=create_distributions(2, 4), b=create_distributions(2, 5)), r"shape \(batch, 4\)"),
        (lambda: create_adder()(a=create_distributions(2, 4), b=create_distributions(3, 4)), "differ in size"),
        (lambda: create_adder()(a=create_distributions(2, 4), b=create_distributions(2, 4).log()), "from 0 to 1"),
        (lambda: create_adder()(a=create_distributions(2, 4), b=create_distributions(2, 4) * math.nan), "nan"),
        (lambda: create_adder(log=True)(a=create_distributions(2, 4), b=create_distributions(2, 4)), "at most 0"),
        (lambda: create_adder()(a=create_distributions(2, 4), b=torch.full((2, 4), 0.5)), "softmax"),
        (
            lambda: create_adder()(
                a=create_distributions(1, 4), b=create_distributions(1, 4), c=create_distributions(1, 4)
            ),
            "not in `inputs`",
        ),
        (lambda: create_adder()(a=[Tagged([0.5])], b=[[]]), "pairs"),
        (lambda: create_adder()(a=[Tagged([("high", 1)])], b=[[]]), "one number"),
        (lambda: create_adder()(a=[Tagged([(0.5, 1)], [[0, 1]])], b=[[]]), "indices"),
        (lambda: create_adder(provenance="topk"), "not differentiable"),
        (lambda: Module(ADDITION, {"c": OneOf(range(2))}), "not a relation"),
        (lambda: Module(ADDITION, {"a": range(2)}), "OneOf"),
        (lambda: Module(ADDITION, outputs={"totl": None}), "totl"),
        (lambda: Module(ADDITION + "\nevidence a(1)", {"a": OneOf([0, 1])})(torch.tensor([[1.0, 0]])), "evidence"),
    ],
)
def test_invalid_usage_error_messages(call, message):
    with pytest.raises(neurodl.Error, match=message):
        call()


@pytest.mark.parametrize("provenance", [name for name in PROVENANCES if "sample" not in name and "debug" not in name])
def test_module_matches_program_run_of_same_provenance(provenance):
    roads, weights = [(0, 1), (1, 2), (0, 2), (2, 0), (1, 0)], create_distributions(1, 5).sqrt()
    program = neurodl.compile(ROUTES + "\nquery route")
    tuples, values = Module(program, {"road": AnyOf(roads)}, provenance=provenance)(weights)
    result = program.run({"road": neurodl.Facts(roads, weights[0].tolist())}, provenance=provenance)
    assert dict(zip(tuples, values[0].tolist(), strict=True)) == pytest.approx(result["route"].probabilities())


def test_call_facts_override_shared_facts():
    module = Module(ADDITION, outputs={"total": [3, 7]}, facts={"a": iter([1])})
    assert module(b=[[2], [6]]).tolist() == [[1, 0], [0, 1]]
    assert module(a=[[5]], b=[[2]]).tolist() == [[0, 1]]
