import msgspec
import pytest

from streamlogit.config import Settings
from streamlogit.config.expressions import create_scope
from streamlogit.errors import InputError
from streamlogit.expressions.compiler import compile_program
from streamlogit.expressions.tree import Coercion, Field, ListMembership, Type, Variable
from tests.support.serde import create_config


def create_derived_config(derived, **events):
    return create_config(features={"numbers": ["x"], "derived": derived}, events=events)


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("a * * 2", "column 5", "invalid syntax"),
        ("a +", "column 4", "invalid syntax"),
        ("a +\n  sqr(b)", "line 2, column 3", 'unknown function "sqr"'),
        ('größe + "a" * 2', "column 9", "expected a number, found a string"),
        ("1 + abs(a, b)", "column 5", "wrong argument count for abs(): 2; expected 1"),
        ("a == true", "column 6", "write True"),
        ("a == None", "column 1", 'use "is None"'),
        ("a is 5", "column 1", '"is" can only be followed by None'),
        ('a < "soon"', "column 1", 'ISO 8601 time, found "soon"'),
        ('1 if a else "b"', "column 1", "cannot mix strings"),
        ("a in (b, 2)", "column 1", "expected a literal"),
        ("{}[a]", "column 1", "at least one value"),
        ("sum(i.price * rate for i in cart)", "column 15", 'only read "i", not "rate"'),
        ("a) + (b", "column 1", "unbalanced"),
        ("1e999", "column 1", "finite number"),
        ("a[0]", "column 1", "`a[0]` is not supported"),
        ("1 + (lambda: 1)", "column 6", "not supported"),
        ("__import__('os').getcwd()", "column 1", 'unknown function "__import__"'),
        ("a" + " + a" * 200, "column 1", "more than 150 levels"),
        ("-" * 100_000 + "a", "column", "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_the_key_and_the_position(text, position, message):
    with pytest.raises(InputError) as error:
        create_derived_config({"x": text})
    assert str(error.value).startswith(f"features.derived.x: {position}")
    assert message in str(error.value)


def test_filter_error_names_its_key():
    with pytest.raises(InputError, match=r'^events\.filter: column 1 of `type = "a"`.*=='):
        create_derived_config({}, filter='type = "a"')


def test_cyclic_definitions_are_rejected():
    with pytest.raises(InputError, match='"x" depends on itself'):
        create_derived_config({"x": "y + 1", "y": "x + 1"})


def test_exponential_expansion_is_rejected():
    derived = {f"d{index}": f"d{index + 1} + d{index + 1}" for index in range(40)}
    with pytest.raises(InputError, match="more than 10,000 operations"):
        create_derived_config(derived)


def test_feature_cannot_be_derived_from_the_label():
    with pytest.raises(InputError, match="cannot read the label"):
        create_derived_config({"x": "y * 2", "y": "label + 1"})


def test_settings_are_hashable_and_survive_serialization():
    settings = create_derived_config({"x": "a + 1"}, filter="a > 0").settings
    restored = msgspec.json.decode(msgspec.json.encode(settings), type=Settings)
    assert {settings} == {restored}


def test_variables_and_lists_become_inputs():
    config = create_derived_config({"x": "cents / 100"})
    variables = {"score": Type.NUMBER, "profile.card.count": Type.NUMBER}
    scope = create_scope(config.events, config.features, variables, ["trusted"])
    text = "score > 0.5 and profile.card.count < x and card in lists.trusted"
    assert set(compile_program([scope.parse_condition(text, "rule")]).inputs) == {
        Variable("score", Type.NUMBER),
        Variable("profile.card.count", Type.NUMBER),
        Field("cents", Coercion.NUMBER, Type.NUMBER),
        ListMembership("trusted", Field("card", Coercion.STRING, Type.STRING)),
    }
    for text, message in (
        ("profile.card.cout > 1", 'did you mean "profile.card.count"'),
        ("card in lists.other", 'unknown list "other"'),
    ):
        with pytest.raises(InputError, match=message):
            scope.parse_condition(text, "rule")
