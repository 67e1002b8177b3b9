import pytest

from streamlogit.config import format_duration, load_config, parse_config, parse_duration
from streamlogit.errors import InputError

SMALLEST = {"name": "fraud", "features": {"numbers": ["amount"]}}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('\ufeffname = "fraud"\n[features]\nnumbers = ["amount"]\n')
    return path


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"features": {"nubers": ["a"]}}, 'did you mean "features.numbers"'),
        ({"treshold": {}}, 'did you mean "threshold"'),
        ({"model": {"wait": "7d"}}, 'did you mean "labels.wait"'),
        ({"features": {}}, "name at least one"),
        ({"features": {"numbers": "amount"}}, "features.numbers"),
        ({"features": {"numbers": ["a", "a"]}}, '"a" is named twice'),
        ({"features": {"numbers": ["label"]}}, "cannot also be a feature"),
        ({"features": {"numbers": ["a"], "crosses": [["a", "b"]]}}, 'crosses names "b"'),
        ({"kafka": {"format": "xml"}}, 'choose from "avro", "email", "json", "msgpack"'),
        ({"kafka": {"labels": "chargebacks"}}, "needs labels.unlabelled"),
        ({"labels": {"wait": "a week"}}, "is not a duration"),
        ({"threshold": {"policy": "budget"}}, "budget needs a value"),
        ({"threshold": {"value": 50}}, "from 0 to 1"),
        ({"threshold": {"policy": "cost", "value": 5}}, "needs events.amount"),
        ({"model": {"classes": ["a", "b"], "flag_classes": ["c"]}}, '"c" is not one of'),
        ({"model": {"optimiser": "sgd"}}, "needs a learning_rate"),
        ({"name": "my detector"}, "topic names"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(tables, message):
    with pytest.raises(InputError) as raised:
        parse_config(SMALLEST | tables)
    assert message in str(raised.value)


def test_the_environment_overrides_the_file(path):
    environment = {
        "STREAMLOGIT_KAFKA__BOOTSTRAP_SERVERS": "broker:9092",
        "STREAMLOGIT_THRESHOLD__VALUE": "0.9",
        "STREAMLOGIT_LABELS__FLAGS_BLOCK": "false",
        "STREAMLOGIT_FEATURES__CATEGORIES": "country, channel",
        "STREAMLOGIT_FEATURES__TEXT": '["the memo"]',
        "STREAMLOGIT_PORT": "tcp://set-by-kubernetes",
    }
    config = load_config(path, environment)
    assert config.kafka.bootstrap_servers == "broker:9092"
    assert (config.threshold.value, config.labels.flags_block) == (0.9, False)
    assert config.features.fields == ("amount", "country", "channel", "the memo")


def test_a_misspelt_variable_is_named(path):
    with pytest.raises(InputError, match=r'STREAMLOGIT_KAFKA__EVENT.*"kafka\.events"'):
        load_config(path, {"STREAMLOGIT_KAFKA__EVENT": "payments"})


def test_a_file_that_is_missing_or_not_toml_is_named(path):
    with pytest.raises(InputError, match=r"nowhere\.toml"):
        load_config(path.with_name("nowhere.toml"))
    path.write_text("name = fraud")
    with pytest.raises(InputError, match="line 1"):
        load_config(path)


@pytest.mark.parametrize("text", ["250ms", "90s", "15m", "12h", "7d"])
def test_durations_are_read_as_they_are_written(text):
    assert parse_duration(format_duration(parse_duration(text))) == parse_duration(text)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"links": [["card", "card"]]}, "expected one of the entities"),
        ({"links": [["card", "ip"]]}, "expected one of the entities"),
        ({"links": [["country", "shop"]]}, "expected one of the entities"),
        ({"links": [["card", "shop"], ["shop", "card"]]}, "named twice in links"),
        ({"location": ["latitude"]}, "expected a latitude field and a longitude field"),
        ({"location": ["x", "y"], "entities": []}, "location needs entities"),
    ],
)
def test_invalid_links_and_location_are_rejected(features, message):
    features = {"entities": ["card"], "categories": ["country", "shop"]} | features
    with pytest.raises(InputError, match=message):
        parse_config({"name": "test", "features": features})
