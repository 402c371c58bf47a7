"""Every guess from a name, and every threshold, that decides how a model is read or judged.

A name may choose how a model is called, or raise a warning. It never decides that a law has failed.
"""

import re

import torch

# Arguments. Each pattern must match a whole name.
TARGETS = re.compile(r"(lm_)?labels?|y[bs]?|next_tokens|(targets?|label|tgt|trg)(_ids|_seq|_tokens|_tensor)?")
COUNTER = re.compile(r"batch_(idx|index|nb)|(current_|global_)?(epoch|step)|iter\w*|start\w*|offset")
STATE = re.compile(r"(prev_|init_|initial_)?(hidden\w*|\w*states?|hx?|h_?0|hc|mems?|\w*cache|past\w*)")
LENGTHS = re.compile(r"(\w+_)?(lengths|lens)")
BATCH_SIZE = re.compile(r"b|n|bs|bsz|b_?size|\w*batch\w*|n(um)?_(seqs|rows|samples)")
LOGITS = re.compile(r"(logit|log_prob|pred|out|score)\w*")
CAUSAL_MASK = re.compile(r"(?!.*pad).*mask.*")
PADDING_MASK = re.compile(r"attention_mask|(\w+_)?pad(ding)?_mask")
CACHE = re.compile(r"past(_key_values?|_kvs?|_caches?)?|(kv_?|key_value_)?caches?|cache_params")
FIRST_POSITION = re.compile(r"position_ids|pos_ids|positions|input_pos|cache_position|start_pos|start|offset")
TEACHER_FORCING = re.compile(r"teach\w*_forc\w*|tf_ratio")
MODEL = re.compile(r"model|net|lm|gpt|m|self")
ASKS_FOR_LOSS, USES_CACHE, POSITIONS, DECODER_INPUT = "return_loss", "use_cache", "position_ids", "decoder_input_ids"
GENERATION = {  # the arguments of `generate`, by their names in transformers
    "max_new_tokens": re.compile(
        r"(max|num|n)?_?(new|gen|generate)?_?(tokens?|chars?|steps|len|length)|n|seq_len|max_new"
    ),
    "temperature": re.compile(r"temp(erature)?"),
    "top_k": re.compile(r"(top_?)?k"),
    "top_p": re.compile(r"(top_?)?p"),
    "do_sample": re.compile(r"(do_)?sampl(e|ing)"),
    "repetition_penalty": re.compile(r"rep\w*_penalty"),
    "eos_token_id": re.compile(r"(eos|stop|end)(_token)?(_id|_idx)?"),
    "context": re.compile(r"(context|ctx|block)(_size|_len|_length)?"),
}
SIZES = {
    "heads": re.compile(r"(n|num)?_?(attn_|attention_)?heads|(n|num)_?head"),
    "layers": re.compile(r"(n|num)_?((enc|dec)(oder)?_)?(layer|block)s?"),
    "experts": re.compile(r"(n|num)_?experts?"),
    "context": re.compile(r"block_size|(max_)?(context|seq|sequence)_(len|length|size)|max_len(gth)?"),
    "tokens": re.compile(r"((src|tgt|trg)_)?vocab_size"),
    "width": re.compile(r"d_model|d_ff|n_embe?d|(emb|embed|embedding|hidden|hid)_(dim|size)"),
    "rows": re.compile(r"batch_size"),
    "dropout": re.compile(r"dropout(_rate|_p|_prob)?"),
    "rate": re.compile(r"lr|learning_rate"),
}
TEMPERATURE, TOP_K = re.compile(r"temperature", re.I), re.compile(r"top_?k", re.I)  # variables of a script's sampler
NO_FORCED_TOKENS = dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "suppress_tokens"]) | {"num_beams": 1}
USUALLY_SHIFTED, USUALLY_UNSHIFTED = ("targets", "y"), ("input_ids", "labels")

# Methods, attributes and outputs
LOSS_METHODS = ("loss", "compute_loss", "get_loss", "loss_fn")
STATE_METHODS = ("init_hidden", "init_state", "initial_state", "zero_state", "init_states", "begin_state")
CACHE_METHODS = ("new_cache", "init_cache", "make_cache", "create_cache", "empty_cache")
PADDING_ID = re.compile(r"(src_|source_)?pad(ding)?(_token)?_(id|idx|index)")
RESET_METHOD = re.compile(r"(reset|clear)(_\w*(state|hidden|cache|mem)\w*)?")
LOSS_ATTRIBUTES = ("loss", "last_loss")
MAIN_OUTPUTS = ("logits", "loss")
CONFIGS = ("config", "cfg", "args", "params", "hparams")
CONTEXT = re.compile(
    r"(max_|n_)?(context|ctx|seq|sequence|block|positions?|pos|len|length|T)_?(len|length|size|embeddings|window)?"
)
TIE_SETTING = re.compile(r"(.*_)?(tied?|tying)(_.*)?")

# Source code
ZERO_TEMPERATURE = r"temp\w* *(==|<=|>|!=) *0(\.0*)?(?![\d.])"
TYING_LINE = r"weight\b.*(=|copy_\().*\.weight\b|=.*Parameter\(.*\.weight\b|register_buffer.*\.weight\b"
BATCH_AXIS, TIME_AXIS = r"\b(b|bs|bsz|n_?batch|batch\w*)", r"\b(t|l|s|seq\w*|time\w*|len\w*)"
MEASUREMENT = r"\.shape\b|\.size\(|\blen\("
SEEDS, RESUMES = r"(?i)seed|random_state|generator ?=", r"optim\w*\.load_state_dict\("
RANDOM_SPLIT, SHUFFLE = r"(random|train_test)_split\((?!.*shuffle ?= ?False)", r"\.shuffle\((?!\w*train)"
SPLITS_AT_BLANKS = r"\.split\(['\"] ['\"]\)"
FIRST_PART = r"train\w*\b.*= .*\[ ?: ?[^]-]+\]"
SAVES_WEIGHTS, SAVES_MORE = r"torch\.save\(\s*[\w.]+\.state_dict\(\)", r"dumps?\(|np\.save"
TRAINS = re.compile(r"\.backward\(|\b(\w*train\w*|fit)\(")
SAMPLER = re.compile(r"generat|sampl|translat|greedy|beam|predict|multinomial")  # the name of one
PERIODIC = re.compile(r"[^'\"].* % .+ == .+|not [^'\"].* % .+|\w+ - (last|prev)\w* >=? .+")
TOTAL = re.compile(r"[\w.]*(loss|total|running)\w*(\.item\(\))?", re.I)
SETTING = re.compile(r"batch_size|lr|learning_rate|dropout(_rate)?|weight_decay", re.I)
GROUP_SETTING = re.compile(r"weight_?decay\w*|wd|decay|learning_rate")  # keys of an optimizer's group
RATE = re.compile(r"(\w+_)?(lr|learning_rate)|.*\['lr'\]")
BEST = re.compile(r"(self\.)?_?best\w*")
TOSS = re.compile(r"[\w.]*(random|rand|uniform)\((1|0, 1)?\)(\.item\(\))?")
TEACHING = re.compile(r"teach|taught|forc|\btfr?\b|tf_ratio", re.I)
TRUTH = re.compile(r"true|truth|target|trg|tgt|gold|label|real|(?<![a-z])ref", re.I)
OWN_GUESS = re.compile(r"generated|pred|argmax|top_?[1i]|hyp|(?<![a-z])out", re.I)
EDIT_DISTANCE = re.compile(r"levenshtein|edit_?dist", re.I)

# A script's variables. Each pattern must match the whole of a path, such as `data.val_set`.
SPLIT = re.compile(r"split\w*|(data_?)?(mode|set|type)|which|phase|subset")
_PART = r"(.*[._])?x?_?({})(_?(data|set|loader|dl|ds|iter|ids|tokens|pairs|x|src|split|tensor|examples|texts?|lines))*"
HELD_OUT = re.compile(r"(?!.*train[^.]*$)" + _PART.format("val|valid|validation|dev|test|eval"), re.I)
HELD_OUT_BATCH = re.compile(r".*\('(val|valid|validation|dev|test|eval)'\)", re.I)
HELD_OUT_SCORE = re.compile(r"\b(val|valid|validation|dev|test)[\s_-]*(loss|acc|ppl|perpl)|loss[\s_(]*(val|test)", re.I)
TRAINING_DATA = re.compile(_PART.format("train|training|tr"), re.I)
OF_HELD_OUT = re.compile(r"(^|[._])(val|valid|validation|dev|test|eval)(set|data\w*|loader)?[._]", re.I)  # a part of it
SOURCE_MASK = re.compile(r"(src|source|enc(oder)?|memory)\w*_masks?")
UNKNOWN_TOKEN = re.compile(r"\W*_*(unk|unknown|oov)_*\W+|UNK", re.I)
SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]|_\w+|[A-Z]{3,}")
WORD_EDGES = ("</w>", "Ġ", "▁", "##", "@@")  # as tokenizers mark them
GARBLED = re.compile("â[€\x80].|Ã[\xa0-\xbf]")  # a quotation mark or an accent, read as Latin-1
EPOCHS = re.compile(r"(.*\.)?(n|num|max|total|nb)?_?(train_)?epochs", re.I)

# Values
UNSET = 2.0**-60  # what `torch.empty` holds in a script: as good as 0, and exact in bfloat16
BANNED = -1e3  # a logit below it is that of a token that is never allowed
MASKED = -5_000  # a score below it is hidden: some models mask with -10,000 and not with minus infinity
WEAK_FILL = (-5e5, -10)  # a mask's fill in this range is one that scores could overcome
CLEARLY = 1e-3  # a relative difference that no rounding in float32 explains
DOUBTFUL = 1e-4  # without float64, a leak above it is not put down to rounding
STRAYS = 0.02  # the share of a change that may reach other rows, before a layout is ruled out
MOST_LABELS = 0.9  # the share of them that must fit a shift
MOST_UNKNOWN, FEWEST_LABELS = 1 / 3, 500  # the share of a text that may be the unknown token; to measure that on
SLACK = 1.3  # the factor by which a count may be off, as batches differ in size
LEAST_READ = 0.85  # the share of a text that an epoch's slices must reach
SLOWEST_TURN = 5e-8  # radians a position, in a rotation; published models stay above it
ONLY_TO_LOG = 1e3  # a limit for clipping that no gradient should reach
HIGHEST_DROPOUT = 0.75
SCALE_WITHIN, LOSS_WITHIN = 0.01, 5e-3  # of their usual values

# Effort
LONGEST_INPUT = 8192
LONGEST_COLLECTION = 10_000  # a longer list, dict or array is a vocabulary or a data set
SMALL_MODEL = 3_000_000  # weights; it is checked sooner on one thread
LARGE_MODEL = 20_000_000  # weights; it gets fewer inputs
CHEAP, AFFORDABLE = 0.2, 0.5  # estimated seconds a call: for a backward pass too, and for several calls


def tolerance_of(dtype: torch.dtype) -> float:
    """Three fifths of the digits must agree."""
    return torch.finfo(dtype).eps ** 0.6


def highest_first_loss(uniform: float) -> float:
    """`uniform` is ln V, the loss of a blind guess."""
    return 1.5 * uniform + 1


def ending_ids(model: object, or_padding: bool = True) -> set[int]:
    """Those that the model or its configs name as the end of a text, or as padding after it."""
    pattern = rf"(eos|eot|end{'|pad' if or_padding else ''})\w*_(id|idx|index)"
    holders = [model, *(getattr(model, name, None) for name in (*CONFIGS, "generation_config"))]
    settings = (item for holder in holders for item in getattr(holder, "__dict__", {}).items())
    found = [value for name, value in settings if re.fullmatch(pattern, name)]
    return {id for value in found for id in (value if isinstance(value, list) else [value]) if type(id) is int}


def fills_in(name: str) -> bool:
    """Whether a parameter of this name is one that a guess gives a value to."""
    return any(pattern.fullmatch(name.lower()) for pattern in (COUNTER, LENGTHS, STATE, TARGETS, TEACHER_FORCING))
