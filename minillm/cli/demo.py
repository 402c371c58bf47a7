"""`minillm demo`: both models at work, with nothing read, downloaded or saved."""

from argparse import Namespace

from ..data import sums
from ..decoding import answer
from ..jobs import pairs_job
from ..recipes import RECIPES
from ..training import evaluate
from .guards import choose_device
from .progress import train_visibly
from .sources import SUMS
from .tables import headline, print_history, print_table
from .trace import tutorial_trace

OPERANDS = [(829, 33), (58, 136), (22, 593), (243, 269), (1, 1)]  # the peek tutorial's five


def run(args: Namespace) -> None:
    device = choose_device(args.device)
    print(f"1. One batch through the decoder tutorial's language model\n\n{tutorial_trace('lm')}")

    print("\n2. A GRU with a peek decoder learns to add\n", flush=True)
    questions, recipe = [f"{a}+{b}" for a, b in OPERANDS], RECIPES["fast"]["seq2seq"]
    unseen = {*questions, *(f"{b}+{a}" for a, b in OPERANDS)}
    job = pairs_job([pair for pair in sums(SUMS) if pair[0] not in unseen], None, recipe, seed=0)
    print_history(train_visibly(job.model.to(device), job.data, job.held_out, recipe, seed=0), "seq2seq")
    print(f"\nValidation: {headline(evaluate(job.model, job.validation), 'seq2seq')}")

    print("\n3. It answers sums that it has not seen\n")
    answers = answer(job.model, job.tokenizer, questions)
    print_table(["question", "answer", "true sum"], zip(questions, answers, map(sum, OPERANDS), strict=True))
