"""Libraries that open files in compiled code, behind Python's back: how each known one is redirected."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from typing import Any

from .redirection import Redirection

READERS = ["torch.load", "torch.from_file", "torch.jit.load", "safetensors.safe_open", "safetensors.torch.safe_open"]
READERS += [f"tokenizers.{name}" for name in ("Tokenizer.from_file", "Tokenizer.train", "models.BPE.from_file")]
READERS += [f"tokenizers.models.{name}" for name in ("BPE.read_file", "WordPiece.from_file", "WordPiece.read_file")]
READERS += [f"tokenizers.{kind}Tokenizer.__init__" for kind in ("ByteLevelBPE", "CharBPE", "SentencePieceBPE")]
READERS += ["tokenizers.BertWordPieceTokenizer.__init__", "tokenizers.SentencePieceUnigramTokenizer.__init__"]
READERS += [f"sentencepiece.SentencePieceProcessor.{name}" for name in ("LoadFromFile", "load_from_file")]
# With the place of the path among the arguments.
WRITERS = dict.fromkeys(["torch.save", "torch.jit.save", "torch.jit.ScriptModule.save", "tokenizers.Tokenizer.save"], 1)
WRITERS |= dict.fromkeys(["safetensors.serialize_file", "safetensors.torch.serialize_file"], 1)
WRITERS |= {"tokenizers.implementations.BaseTokenizer.save_model": 1}

# Their compiled parts write no file of their own accord, other than by the functions above.
KNOWN = {
    *("torch", "triton", "numpy", "scipy", "pandas", "sklearn", "numba", "h5py"),
    *("safetensors", "tokenizers", "sentencepiece", "tiktoken", "regex", "xxhash", "hf_xet", "google", "yaml"),
    *("matplotlib", "PIL", "kiwisolver", "contourpy", "fontTools", "markupsafe", "pydantic_core", "psutil"),
    *("charset_normalizer", "aiohttp", "multidict", "yarl", "frozenlist", "propcache", "_cffi_backend", "wrapt"),
}
TRUSTED = "MINILLM_TRUST"


def replacements(redirection: Redirection) -> dict[str, Callable]:
    """What makes a replacement out of each function."""
    found: dict[str, Callable] = dict.fromkeys(READERS, partial(_reader, redirection))
    for name, place in WRITERS.items():
        found[name] = partial(redirection.replacement, handle=partial(redirection.write, keep=False), place=place)
    return found | {
        "sqlite3.connect": partial(redirection.replacement, handle=redirection.write),
        "h5py.File.__init__": partial(redirection.replacement, handle=redirection.open, place=1),
        "sentencepiece.SentencePieceTrainer._Train": partial(_piece_trainer, redirection),
    }


def _current(redirection: Redirection, value: Any) -> Any:
    """The script's own version of a file, if this names one."""
    if isinstance(value, list):
        return [_current(redirection, item) for item in value]
    if not (isinstance(value, str | os.PathLike) and redirection.is_on):
        return value
    with redirection.bypassed():
        real = redirection.shadow.real(value)
        return str(twin) if real and os.path.isfile(twin := redirection.shadow.twin(real)) else value


def _reader(redirection: Redirection, original: Callable) -> Callable:
    @wraps(original, updated=())
    def read(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: _current(redirection, value) for name, value in kwargs.items()}
        return original(*_current(redirection, list(args)), **keywords)

    return read


def _piece_trainer(redirection: Redirection, original: Callable) -> Callable:
    """It takes its options by name or as a command line, and writes two files that start with `model_prefix`."""

    def train(arg: str | None = None, **options: Any) -> Any:
        options |= dict(word.lstrip("-").partition("=")[::2] for word in shlex.split(arg or "", posix=False))
        if inputs := options.get("input"):
            options["input"] = _current(redirection, inputs if isinstance(inputs, list) else str(inputs).split(","))
        if prefix := options.get("model_prefix"):
            open(model := f"{prefix}.model", "wb").close()
            options["model_prefix"] = _current(redirection, model).removesuffix(".model")
        return original(**options)

    return train


def refuse_if_unknown(spec: ModuleSpec) -> None:
    """A compiled module, where the kernel cannot fence it in. A library that only tries the import does without."""
    package = spec.name.partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or package.endswith("__mypyc")  # or Python, compiled as it is
    if not (is_pythons or package in {*KNOWN, *os.environ.get(TRUSTED, "").split(",")}):
        advice = f"check a copy of the folder, with {TRUSTED}={package} in the environment"
        raise ImportError(f"on this system minillm cannot keep {package} from changing your files; {advice}")
