import pytest

import neurodl

COLUMNS = "type f(bound x: String, free y: String)"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f'@gpt("{{{{x}}}} {{{{z}}}}") {COLUMNS}', "`{{z}}` names no column"),
        (f'@gpt("{{{{x}}}} {{{{first name}}}}") {COLUMNS}', "`{{first name}}` names no column"),
        (f'@gpt("Say {{{{y}}}}") {COLUMNS}', "never uses the bound column `x`"),
        (f"@gpt {COLUMNS}", "takes one prompt"),
        (f"@gpt(3) {COLUMNS}", "`prompt` must be a string"),
        ('@gpt("{{x}}") type f(bound x: String, i32)', "a name for each column"),
        ('@gpt("{{x}}") type f(bound x: String, y: Tensor)', "cannot answer with the Tensor"),
        ('@gpt("{{x}}") type $f(x: String) -> String', "type of a relation"),
        ('@gpt("{{x}}", choices = ["a"]) type f(bound x: String, y: i32)', "'a' is not a valid i32"),
        ('@gpt("{{x}}", choices = [300]) type f(bound x: String, y: u8)', "300 is not a valid u8"),
        ('@gpt("{{x}}", choices = ["a"]) type f(bound x: String)', "exactly one free column"),
        ('@gpt("{{x}}", many = true) type f(bound x: String)', "`many` needs a free column"),
        ("@gpt_extract_info(prompts = []) type f(bound x: String, y: i32)", "one entry for each relation"),
        (
            '@gpt_extract_info(prompts = ["a", "b"]) type f(bound x: String, y: i32), g(bound z: String, y: i32)',
            "same bound columns",
        ),
        (
            '@gpt_extract_info(prompts = ["a"], examples = [(["t"], [[(1, 2)]])]) type f(bound x: String, y: i32)',
            "must have 1 values",
        ),
        ("@py_eval type $f(i32) -> i32", "one function of one String"),
    ],
)
def test_bad_declaration_is_a_compile_error(source, message):
    with pytest.raises(neurodl.Error) as raised:
        neurodl.compile(source)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("temprature = 1", "did you mean `temperature`"),
        ('base_url = "http://localhost:1"', "no option `base_url`"),
        ('api_key = "k"', "no option `api_key`"),
        ("trust_remote_code = true", "no option"),
        ("top = 0", "`top` must be an integer"),
        ("temperature = 9", "`temperature` must be a number"),
        ('stop = [""]', "`stop` must be"),
        ('quantize = "half"', "`quantize` must be"),
        ("choices = []", "`choices` is empty"),
        ('choices = ["a", " a"]', "differs from another only in white space"),
        ("decide = true", "nothing to `decide`"),
        ("many = true, top = 2", "cannot be used together"),
        ("top = 2, temperature = 1", "takes no `temperature`"),
        ('examples = [("a", "b", "c")]', "one value for each of the 2 columns"),
        ('examples = [("a", "b")], choices = ["c"]', "not among the choices"),
    ],
)
def test_bad_option_is_a_compile_error(options, message):
    with pytest.raises(neurodl.Error) as raised:
        neurodl.compile(f'@gpt("{{{{x}}}}", {options}) {COLUMNS}')
    assert message in str(raised.value)
