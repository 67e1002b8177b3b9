"""The posterior behind every training error.

Let q be the probability that an event would have been reported by now if it were positive. The
likelihood of no report is 1 − p·q, and its gradient is that of a soft label: the posterior
p(1 − q) / (1 − p·q). So each piece of evidence has the error (posterior after − posterior before).
Over the life of an event that gets a label, the errors sum to y − p.
"""

from streamlogit.jit.decorators import jit_inline


@jit_inline
def compute_posterior(probability: float, exposure: float, is_default_class: bool) -> float:
    """Return the probability of a class, given no report so far.

    `probability` is the model's prediction for the class, and `exposure` is q. The default class
    is the one that is never reported.
    """
    if not exposure:
        return probability
    if is_default_class:
        return probability / (probability + (1.0 - probability) * (1.0 - exposure))
    return probability * (1.0 - exposure) / (1.0 - probability * exposure)
