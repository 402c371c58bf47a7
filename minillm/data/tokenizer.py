"""Characters to ids and back."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from ..errors import MAX_CHARACTERS, InputError

SPECIALS = ("<|pad|>", "<|unk|>", "<|bos|>", "<|eos|>")
PAD, UNK, BOS, EOS = range(-4, 0)  # their places, counted from the end of the vocabulary
_SPELLED = re.compile("|".join(map(re.escape, SPECIALS)) + "|.", re.DOTALL)


class Tokenizer:
    """One id a character, then the special tokens, which a language model does without. The default is the adder's."""

    def __init__(self, characters: str = "0123456789+=", specials: bool = True) -> None:
        if len(characters) > MAX_CHARACTERS:
            raise InputError(f"{len(characters):,} different characters are over the limit of {MAX_CHARACTERS:,}")
        self.characters, self.specials = characters, specials
        self.tokens = [*characters, *(SPECIALS if specials else ())]
        self.ids = {token: id for id, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise InputError("a character is listed twice in the vocabulary")

    @classmethod
    def from_text(cls, text: Iterable[str], specials: bool = True) -> Tokenizer:
        """Digits come first, so that each is its own id."""
        return cls("".join(sorted(set(text), key=lambda c: (not "0" <= c <= "9", c))), specials)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def pad_id(self) -> int:
        return self.ids[SPECIALS[PAD]]

    @property
    def bos_id(self) -> int:
        return self.ids[SPECIALS[BOS]]

    @property
    def eos_id(self) -> int:
        return self.ids[SPECIALS[EOS]]

    def encode(self, text: str, spelled_specials: bool = False) -> list[int]:
        """Text that spells a special token is ordinary text, unless `spelled_specials` is set."""
        try:
            return [self.ids[token] for token in (_SPELLED.findall(text) if spelled_specials else text)]
        except KeyError as unknown:
            raise InputError(f"the character {unknown} is not in the vocabulary") from None

    def encode_long(self, text: str, piece: int = 1 << 20) -> Tensor:
        """`encode` at two bytes a character, where a list would take eight."""
        ids = array("h")
        for start in range(0, len(text), piece):
            ids.fromlist(self.encode(text[start : start + piece]))
        return torch.frombuffer(ids, dtype=torch.int16)

    def pad(self, texts: Sequence[str], length: int) -> Tensor:
        """(len(texts), length) ids, padded on the right. `mask` tells the padding from the rest."""
        if isinstance(texts, str):
            texts = [texts]
        longest = max(texts, key=len, default="")
        if len(longest) > length:
            raise InputError(f"{longest[:40]!r} has {len(longest)} characters, but at most {length} fit")
        padded = torch.full((len(texts), length), self.pad_id)
        content = torch.arange(length) < torch.tensor([len(text) for text in texts])[:, None]
        return padded.masked_scatter(content, torch.tensor(self.encode("".join(texts)), dtype=torch.long))

    def mask(self, ids: Tensor) -> Tensor:
        return ids != self.pad_id

    def decode(self, ids: Sequence[int] | Tensor, keep_specials: bool = False) -> str:
        """The text up to the first PAD or EOS, without special tokens; or, with `keep_specials`, everything."""
        row = ids.tolist() if isinstance(ids, Tensor) else ids
        if not isinstance(row, Sequence) or any(isinstance(id, Sequence) for id in row):
            raise InputError("decode takes a single row of ids")
        for id in row:
            if not 0 <= id < len(self):
                raise InputError(f"id {id} is outside a vocabulary of {len(self)}")
        tokens = [self.tokens[id] for id in row]
        if keep_specials:
            return "".join(tokens)
        before_end = takewhile(lambda token: token not in (SPECIALS[PAD], SPECIALS[EOS]), tokens)
        return "".join(token for token in before_end if token not in SPECIALS)

    def as_typed(self, prompt: str) -> str:
        """Reads full-width forms as the known characters, and drops spaces if the vocabulary has none."""
        if not self.ids.keys() >= set(prompt):
            prompt = unicodedata.normalize("NFC", prompt)  # as files are read
        folded = "".join(
            c if c in self.ids or not _is_full_width(c) else unicodedata.normalize("NFKC", c) for c in prompt
        )
        return folded if " " in self.ids else folded.replace(" ", "")


def _is_full_width(character: str) -> bool:
    # NFKC alone would also read ² as 2.
    return unicodedata.east_asian_width(character) == "F"
