"""A line on what each curve and result means. `docs/reference/results.md` defines them exactly."""

import re
from collections.abc import Iterable

# The keys are regular expressions, and the first that matches a tag applies.
_MEANINGS = {
    "Environment/Cumulative Reward": "What an agent earns in an episode. It should rise.",
    "Environment/Group Cumulative Reward": "What a group earns in an episode. It should rise.",
    "Environment/Episode Length": (
        "The decisions in an episode. Whether more is better depends on your game."
    ),
    "Environment/Reward Per Step": "The mean reward of one decision, even if no episode ends.",
    "Environment/Lesson Number/.*": "The curriculum's lesson, counted from 0.",
    "Self-play/ELO": "The agent's rating against its past policies. It rises, and may level off.",
    "Win Rate/.*": "The share of the points against this model. Above 0.5, the agent wins.",
    "Lead/.*": "Half of the reward by which the agent beats this model in a game.",
    "Losses/Magnet Loss": "How far the policy is from its own average over the last updates.",
    "Losses/Policy Loss": "The policy's training signal. It wanders, and need not fall.",
    "Losses/(Value|Baseline|Q1|Q2) Loss": "The critic's error. It rises with reward, then falls.",
    "Losses/Pretraining Loss": (
        "How far the agent's actions are from the demonstrations' or the teacher's."
    ),
    "Losses/Smoothness Loss": "How much the mean action changes from one decision to the next.",
    "Steered/.*": "The value that a limit has steered this environment parameter to.",
    "Losses/GAIL Loss": "At 1.39, the agent's play cannot be told from the demonstrations.",
    "Losses/(Curiosity|RND) .*": (
        "How new the scene seems to the agent. It falls as the scene becomes familiar."
    ),
    "(Losses|Policy)/GAIL .*": (
        "A figure of the network that tells the agent's play from the demonstrations."
    ),
    "Losses/.*": "A loss of the algorithm.",
    "Policy/Entropy": "How random the agent's actions are. It should fall slowly, not at once.",
    "Policy/Entropy Above Target": "While this is positive, SAC makes the actions less random.",
    "Policy/.* Entropy Coeff": "How much SAC rewards random actions.",
    "Policy/Approximate KL": "How far an update moves the policy. About 0.02 an action is usual.",
    "Policy/Clip Fraction": "The share of steps at which an update reaches the epsilon limit.",
    "Policy/Explained Variance": "How well the critic predicts returns, where 1 is perfect.",
    "Policy/.*Gradient Norm": "The size of the gradient. Spikes come from surprising steps.",
    "Policy/Lag": "How many updates old the steps are when they are learned. Up to 2 is usual.",
    "Policy/Capped Lag Weights": "The share of steps too old to correct for. Near 0 is good.",
    "Policy/Learning Rate": "The size of each learning step, as scheduled.",
    "Policy/Epsilon": "The limit on one update's change, as scheduled.",
    "Policy/Beta": "How much random actions are rewarded, as scheduled.",
    "Policy/.* Reward": "What an episode earns from this reward signal, times its strength.",
    "Policy/.* (Value|Estimate)": "The return that the critic expects from this reward signal.",
}
_RESULTS = {
    "score": "How the agent does at the end, or now: the mean return of its latest episodes, "
    "with any group reward, and its 95% interval. Under self-play it is the rating.",
    "best score": "The score that the best model had when it played. "
    "The Best model button downloads that model, which may be older than the latest model.",
    "mean reward": "The agent's own reward in its latest episodes, without any group reward.",
}
_FROM_THE_SCENE = "The scene or a plugin records this figure."


def meaning_of(tag: str) -> str:
    for pattern, meaning in _MEANINGS.items():
        if re.fullmatch(pattern, tag):
            return meaning
    return _FROM_THE_SCENE


def explain_results(labels: Iterable[str]) -> dict[str, str]:
    """Explain those figures that are easily confused. A label is like `Ball: best score`."""
    figures = {label.rpartition(": ")[2] for label in labels}
    return {figure: text for figure, text in _RESULTS.items() if figure in figures}


def group_of(tag: str) -> str:
    """Name the heading under which a tag's curve is shown."""
    return "Learning" if tag.startswith(("Policy/", "Losses/")) else "The game"


def title_of(tag: str) -> str:
    return re.sub("^(Environment|Policy|Losses|Self-play)/", "", tag)
