"""How a question and its answer are laid out as ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from ..errors import InputError, require_length
from .tokenizer import Tokenizer

Pair = tuple[str, str]
SPARE_SPACES = re.compile(r"\s+(?=[-+*/×÷^%()=\s])|(?<=[-+*/×÷^%()=])\s+")  # around a sign, or doubled


class Layout(Protocol):
    """These are fields of a model's config, because a trained model understands only its own layout."""

    @property
    def source_length(self) -> int: ...  # of the longest question, to which the others are padded
    @property
    def usual_length(self) -> int | None: ...  # a question that fits it is padded to this instead
    @property
    def target_length(self) -> int: ...  # of the longest answer
    @property
    def reverse_source(self) -> bool: ...
    @property
    def reverse_target(self) -> bool: ...  # the answer is written last character first
    @property
    def equals_in_source(self) -> bool: ...  # if not, "1+1=" is read as "1+1"
    @property
    def spaces_matter(self) -> bool: ...  # if not, "1 + 1" is read as "1+1"


def tidy(question: str, layout: Layout) -> str:
    """Without what is only a way of writing it, so that "1 + 1 =" is "1+1" in training and ever after."""
    if not layout.equals_in_source:
        question = question.removesuffix("=").rstrip()
    return SPARE_SPACES.sub("", question) if " " in question and not layout.spaces_matter else question


def padded_length(question: str, layout: Layout) -> int:
    """It follows from the question alone: the encoder reads padding, so other questions must not add any."""
    return layout.usual_length if layout.usual_length and len(question) <= layout.usual_length else layout.source_length


def as_question(typed: str, tokenizer: Tokenizer, layout: Layout) -> str:
    """What somebody typed, as the model met its questions in training."""
    question = tidy(tokenizer.as_typed(typed.strip()), layout)
    if "=" in question and not layout.equals_in_source:
        raise InputError("the model has never seen a question with '=' in it")
    if not question:
        raise InputError("the question is empty")
    require_length("question", question, layout.source_length)
    return question


def encode_questions(questions: Sequence[str], tokenizer: Tokenizer, layout: Layout) -> Tensor:
    """For questions of one padded length. Reversal comes after padding, so the padding is read first."""
    padded = tokenizer.pad(questions, padded_length(max(questions, key=len), layout))
    return padded.flip(-1) if layout.reverse_source else padded


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of equal keys."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return list(places.values())


def layout_of(pairs: Sequence[Pair]) -> tuple[Tokenizer, dict[str, Any]]:
    """The vocabulary of these pairs, and those fields of a layout that follow from them."""
    questions, answers = _joined(pairs)
    equals_in_source = bool(re.search("=[^\0]|(^|\0)=", questions))
    if not equals_in_source:
        questions = re.sub(r"(?<!\s)\s*=", "", questions)
    spaces_matter = " " in questions and _spaces_could_matter(questions, answers)
    if " " in questions and not spaces_matter:
        questions = SPARE_SPACES.sub("", questions)
    tokenizer = Tokenizer.from_text({*questions, *answers, "="} - {"\0"})  # with "=", sums get the tutorial's 16 tokens
    asked, answered = (Counter(len(found[0]) for found in re.finditer("[^\0]+", side)) for side in (questions, answers))
    return tokenizer, {
        "source_length": max(asked, default=0),
        "usual_length": _usual_length(asked),
        "target_length": max(answered, default=0),
        "equals_in_source": equals_in_source,
        "spaces_matter": spaces_matter,
    }


def _joined(pairs: Sequence[Pair]) -> tuple[str, str]:
    """All questions and all answers, with a NUL between each two. `join` would first make a list of them."""
    questions, answers = bytearray(), bytearray()
    for question, answer in pairs:
        questions += f"{question}\0".encode()
        answers += f"{answer}\0".encode()
    return questions[:-1].decode(), answers[:-1].decode()


def _spaces_could_matter(questions: str, answers: str) -> bool:
    """They cannot in arithmetic, unless they part two numbers or the answers echo them."""
    is_arithmetic = not re.search(r"(^|\0)[^\d\0]+(\0|$)", questions)
    return not is_arithmetic or bool(re.search(r"\d +\d", questions) or SPARE_SPACES.search(answers))


def _usual_length(counts: Counter[int]) -> int | None:
    """The second length to pad to, if one would spare the encoder a third of its reading."""
    longest, fitting = max(counts, default=0), 0
    saved = {0: counts.total() * longest / 3}  # steps that each choice spares; 0 stands for none
    for length in sorted(counts):
        fitting += counts[length]
        saved[length] = fitting * (longest - length)
    return max(saved, key=saved.__getitem__) or None
