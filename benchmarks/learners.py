"""The peers' models. Each is a function that scores one event and then learns from it.

Libraries are imported by the function that needs them, so that a peer loads only its own.
"""

import email
import itertools
import re

NUMBERS = ("amount", "distance", "hour", "account_age", "attempts")
VW_OPTIONS = "--quiet --loss_function logistic --link logistic"
VW_TEXT_OPTIONS = "-b 22 --ftrl --ftrl_alpha 1 --ftrl_beta 0.01 --noconstant"
MAIL_CHARACTERS = 3000  # of the body, as streamlogit reads
WORD = re.compile(r"\w+")


def _get_numbers(event):
    return {name: event[name] for name in NUMBERS}


def _add_categories(features, event):
    features[event["country"]] = features[event["category"]] = features[event["channel"]] = 1
    features[event["card"]] = features[event["terminal"]] = 1  # no two fields share a value
    return features


def create_river_learner():
    from river.linear_model import LogisticRegression

    model = LogisticRegression()

    def decide(event):
        features = _add_categories(_get_numbers(event), event)
        score = model.predict_proba_one(features)[True]
        model.learn_one(features, event["label"])
        return score

    return decide


def create_scaled_river_learner():
    from river.linear_model import LogisticRegression
    from river.preprocessing import StandardScaler

    model, scaler = LogisticRegression(), StandardScaler()

    def decide(event):
        numbers = _get_numbers(event)
        scaler.learn_one(numbers)
        features = _add_categories(scaler.transform_one(numbers), event)
        score = model.predict_proba_one(features)[True]
        model.learn_one(features, event["label"])
        return score

    return decide


def format_vw_line(event):
    return (
        f"{1 if event['label'] else -1} | a:{event['amount']} d:{event['distance']}"
        f" h:{event['hour']} g:{event['account_age']} t:{event['attempts']} {event['country']}"
        f" {event['category'].replace(' ', '_')} {event['channel']} c{event['card']}"
        f" t{event['terminal']}"
    )


def _create_vw_public_scorer(options):
    """Return a function that scores and learns one line, with Vowpal Wabbit's `options`.

    `learn` stores the prediction made before its update, so one call does both.
    """
    from vowpalwabbit import Workspace

    model = Workspace(options)

    def decide(line):
        example = model.parse(line)
        model.learn(example)
        score = example.get_simplelabel_prediction()
        model.finish_example(example)
        return score

    return decide


def _create_vw_binding_scorer(options):
    """Return the same function over the private compiled binding, which is faster."""
    from pylibvw import vw as binding
    from vowpalwabbit import Workspace

    model = Workspace(options)
    parse, learn, finish = binding._parse, binding.learn, binding._finish_example

    def decide(line):
        [example] = parse(model, line)
        learn(model, example)
        score = example.get_simplelabel_prediction()
        finish(model, example)
        return score

    return decide


def create_vw_learner():
    decide = _create_vw_public_scorer(VW_OPTIONS)
    return lambda event: decide(format_vw_line(event))


def create_vw_binding_learner():
    decide = _create_vw_binding_scorer(VW_OPTIONS)
    return lambda event: decide(format_vw_line(event))


def create_vw_mail_learner():
    """Return a learner over a message's distinct unigrams and bigrams, L2-normalized."""
    decide = _create_vw_binding_scorer(f"{VW_OPTIONS} {VW_TEXT_OPTIONS}")

    def decide_mail(event):
        message = email.message_from_bytes(event["raw"])
        texts = (part for part in message.walk() if part.get_content_maintype() == "text")
        body = b" ".join(part.get_payload(decode=True) for part in texts)[:MAIL_CHARACTERS]
        headers = " ".join(map(str, message.values()))
        words = WORD.findall(f"{headers} {body.decode(errors='replace')}".lower())
        tokens = {*words, *map("_".join, itertools.pairwise(words))}
        scale = max(len(tokens), 1) ** -0.5
        return decide(f"{1 if event['label'] else -1} |w:{scale:.4f} {' '.join(tokens)}")

    return decide_mail


LEARNERS = {
    "river": create_river_learner,
    "river_scaled": create_scaled_river_learner,
    "vw": create_vw_learner,
    "vw_binding": create_vw_binding_learner,
    "vw_mail": create_vw_mail_learner,
}
