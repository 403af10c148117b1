"""The built-in prompts, and seeded filler text of any length."""

import random
from dataclasses import dataclass

from kvserve.backends.contract.sampler import Messages


@dataclass(frozen=True)
class Question:
    name: str
    messages: Messages
    expected: tuple[str, ...] = ()
    """Strings that a right answer holds, all of them, in any letter case."""
    kind: str = "question"


def asked(text: str) -> Messages:
    return [{"role": "user", "content": text}]


# A quick run takes the first few of each list, so the most different ones come first.
DRIFT_PROMPTS = tuple(
    Question(name, asked(text))
    for name, text in (
        ("tides", "Explain why the sea has two high tides a day."),
        ("code", "Write a Python function that counts how often each word occurs in a text."),
        ("arithmetic", "A ferry carries 38 cars a trip. How many trips do 250 cars need? Show each step."),
        ("letter", "Write to a neighbour to ask whether you may borrow a ladder."),
        ("sql", "Write an SQL query for the three customers who spent the most last year, and explain it."),
        ("history", "How did railways change the way that towns kept time?"),
        ("json", "Describe an imaginary library book as JSON, with title, author, year and a summary."),
        ("advice", "My bread comes out flat and dense. What are the likely causes?"),
        ("spanish", "Explica en pocas frases por qué cambian las estaciones del año."),
        ("contrast", "Compare a hash table with a balanced tree. When is each the better choice?"),
        ("logic", "Ines is older than Kofi, and Kofi is older than Mei. Who is youngest? Explain why."),
        ("shell", "Write a shell script that deletes log files older than a week, with comments."),
    )
)
LONG_ANSWER = Question(
    "long generation",
    asked("Tell a long story, in many chapters, about a mapmaker who walks the coast of an unknown island."),
)
CODE_REVIEW = Question(
    "code review",
    asked("def first_item(items): return items[0]\n\nWhat does this Python function do on an empty list?"),
)
QUESTIONS = (CODE_REVIEW, DRIFT_PROMPTS[2], DRIFT_PROMPTS[0], DRIFT_PROMPTS[6])

FACTS = (
    ("My dog is called Biscuit.", "What is my dog called?", "Your dog is called", "Biscuit"),
    ("My locker number is 742.", "What is my locker number?", "Your locker number is", "742"),
    ("I live in Lisbon.", "Which city do I live in?", "You live in", "Lisbon"),
    ("I play the trombone.", "Which instrument do I play?", "You play the", "trombone"),
    ("My sister's name is Odile.", "What is my sister's name?", "Your sister's name is", "Odile"),
    ("My bicycle is purple.", "What colour is my bicycle?", "Your bicycle is", "purple"),
)
"""What the user says first, the later question, the start of the answer, and what must follow it."""
NEEDLES = (
    "The secret code of the amber vault is",
    "Doctor Okafor's telephone extension is",
    "The lottery was won by ticket number",
    "The glacier's height in metres is",
    "Captain Lindqvist sails a ship with the number",
    "The orchid was entered in the catalogue as item",
    "The password for the radio tower is",
    "The museum's collection of coins numbers exactly",
    "The express train to the coast is service",
)

_WHO = ("baker", "surveyor", "night porter", "beekeeper", "ferry pilot", "archivist", "potter", "teacher")
_DID = ("repaired", "painted", "measured", "borrowed", "carried", "sketched", "cleaned", "ordered", "sold")
_WHAT = ("a wooden gate", "two lanterns", "the old clock", "a crate of pears", "a long rope", "some maps")
_WHERE = ("by the river", "behind the mill", "at the market", "near the school", "on the hill", "in town")
_WHEN = ("before dawn", "after lunch", "during the storm", "last spring", "at dusk", "on a quiet morning")


def sentences(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [f"The {' '.join(map(draw.choice, (_WHO, _DID, _WHAT, _WHERE, _WHEN)))}." for _ in range(count)]
