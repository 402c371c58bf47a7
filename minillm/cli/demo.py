"""`minillm demo`: both models at work, with nothing read, downloaded or saved."""

from argparse import Namespace

from ..data import sums
from ..jobs.kinds import KINDS
from ..jobs.pairs import SUMS, answer, pairs_job
from ..recipes import RECIPES
from ..training import evaluate
from .display import train_visibly
from .guards import choose_device
from .tables import print_history, print_table
from .trace import tutorial_trace

OPERANDS = [(829, 33), (58, 136), (22, 593), (243, 269), (1, 1)]  # the peek tutorial's five


def run(args: Namespace) -> None:
    device = choose_device(args.device)
    print(f"1. One batch through the decoder tutorial's language model\n\n{tutorial_trace('lm')}")

    print("\n2. A GRU with a peek decoder learns to add\n", flush=True)
    questions, recipe = [f"{a}+{b}" for a, b in OPERANDS], RECIPES["fast"]["seq2seq"]
    unseen = {*questions, *(f"{b}+{a}" for a, b in OPERANDS)}
    job = pairs_job([pair for pair in sums(SUMS) if pair[0] not in unseen], None, recipe, seed=0)
    print_history(train_visibly(job.model.to(device), job.data, job.held_out, recipe, seed=0), KINDS["seq2seq"])
    print(f"\nValidation: {KINDS['seq2seq'].headline(evaluate(job.model, job.validation))}")

    print("\n3. It answers sums that it has not seen\n")
    answers = answer(job.model, job.tokenizer, questions)
    print_table(["question", "answer", "true sum"], zip(questions, answers, map(sum, OPERANDS), strict=True))
