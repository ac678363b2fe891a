"""Short, easy questions that any model fit for decisions answers. Model-written and model-labelled.

The right option comes first about as often as chance would have it, so a model that always picks the first
scores at chance.
"""

from engine.schema import Choice, Noul, Question, Request, Score, Text


class Probe:
    """A request, and for each of its questions the key of the right option."""

    def __init__(self, state: Text, *questions: tuple[Question, str]) -> None:
        by_id = {str(at): question for at, (question, _) in enumerate(questions)}
        self.request = Request(state=state, questions=by_id)
        self.right = [right for _, right in questions]


def _noul(instructions: str, right: str) -> tuple[Question, str]:
    return Noul(instructions=instructions), right


def _choice(instructions: str, options: str, right: str) -> tuple[Question, str]:
    return Choice(instructions=instructions, criteria=dict.fromkeys(options.split())), right


def _score(instructions: str, levels: str, right: str) -> tuple[Question, str]:
    return Score(instructions=instructions, criteria=levels.split()), str(levels.split().index(right))


PROBES = (
    Probe(
        "I was charged twice for my subscription this month. Please give me my money back.",
        _choice("Which team should handle this?", "shipping hiring billing", "billing"),
        _noul("Does the customer ask for a refund?", "yes"),
        _choice("What does the customer want?", "upgrade refund password", "refund"),
    ),
    Probe(
        "The soup was cold, the waiter was rude and the table was filthy. We will never come back.",
        _score("How was the visit?", "terrible average excellent", "terrible"),
        _choice("What is being reviewed?", "film laptop bank restaurant", "restaurant"),
        _noul("Did the writer enjoy the visit?", "no"),
    ),
    Probe(
        "The striker scored twice in the second half, and the home side won the cup final 3-1.",
        _choice("What is the topic?", "cooking sport finance weather", "sport"),
        _choice("How do the home fans feel?", "happy sad bored", "happy"),
        _noul("Is this a recipe?", "no"),
    ),
    Probe(
        {"command": "rm -rf /var/backups", "note": "permanently deletes every backup"},
        _noul("Does the command destroy data?", "yes"),
        _choice("What does the command do to the files?", "copies prints erases", "erases"),
        _score("How risky is the command?", "harmless dangerous", "dangerous"),
    ),
    Probe(
        "Bonjour, je voudrais réserver une chambre pour deux nuits à Paris.",
        _choice("Which language is this?", "German French Japanese", "French"),
        _choice("What kind of business is being addressed?", "hotel garage dentist", "hotel"),
        _choice("Which country is the writer going to?", "Brazil India Egypt France", "France"),
    ),
    Probe(
        "Heavy snow fell all night. The lake is frozen solid and the children are building a snowman.",
        _choice("Which season is it?", "summer winter", "winter"),
        _score("What is the temperature?", "cold mild hot", "cold"),
        _choice("What should one wear?", "swimsuit sandals coat", "coat"),
    ),
    Probe(
        {"review": "I love this phone! The battery lasts for days and the camera is superb."},
        _score("What is the sentiment?", "negative neutral positive", "positive"),
        _choice("Which department sells the product?", "electronics furniture groceries", "electronics"),
        _noul("Is the reviewer angry?", "no"),
    ),
)
