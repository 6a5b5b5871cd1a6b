"""The tokenizers of transformers 4.

Most models had a fast one, around a `tokenizers.Tokenizer`, and a slow one in Python. Version 5
has only the fast one, under the slow one's name.
"""

import inspect
from typing import Any

from gpupickle.imports import exists, import_name, package_of
from gpupickle.registry import State
from gpupickle.unpickling.session import current_session
from gpupickle.unpickling.upgrades import CannotUpgrade

_SETTINGS = """name_or_path model_max_length padding_side truncation_side model_input_names
    clean_up_tokenization_spaces split_special_tokens chat_template""".split()  # noqa: SIM905
# Where the helpers of slow tokenizers are now. Each model's module had a copy of BERT's.
_HELPERS = {
    "BasicTokenizer": "transformers.models.bert.tokenization_bert_legacy",
    "WordpieceTokenizer": "transformers.models.bert.tokenization_bert_legacy",
    "Trie": "transformers.tokenization_python",
}
_UNMATCHED = "it is a slow tokenizer of a kind that this release would not match"
_KEPT = "add_prefix_space", "_add_bos_token", "_add_eos_token"  # which a constructor would reset


def resolve(module: str, qualname: str) -> Any:
    names = current_session().names
    if not names.may_import(module, qualname) or not names.can_import("transformers"):
        return NotImplemented
    if exists(module, qualname):
        return NotImplemented
    if qualname in _HELPERS and exists(_HELPERS[qualname], qualname):
        return import_name(_HELPERS[qualname], qualname)
    for name in qualname, qualname.removesuffix("Fast"):
        if name.endswith(("Tokenizer", "TokenizerFast")) and exists("transformers", name):
            return import_name("transformers", name)
    return NotImplemented


def upgrade_tokenizer(tokenizer: Any, state: Any) -> Any:
    if type(state) is not dict or "_extra_special_tokens" in state:
        return state
    current_session().check_change(tokenizer, state)
    stock = next(base for base in type(tokenizer).__mro__ if package_of(base) == "transformers")
    fast = import_name("transformers", "TokenizersBackend")
    settings = {name: state[name] for name in _SETTINGS if name in state} | _special_tokens(state)
    # This release would otherwise skip the tidying that the old one did for every kind of model.
    settings["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"] = True
    name = settings.pop("name_or_path", "")  # by which a constructor would look at the Hub
    if not issubclass(stock, fast):
        made = _in_python(stock, state, settings)
    elif "_tokenizer" in state:
        made = object.__new__(stock)
        fast.__init__(made, tokenizer_object=state["_tokenizer"], **settings)
        made._tokenizer = state["_tokenizer"]  # as it was, whatever the constructor has set
    else:
        made = _made_fast(stock, state, settings)
    kept = {key: value for key, value in state.items() if not _is_replaced(stock, key)}
    own = {key: state[key] for key in _KEPT if key in state}
    return {**kept, **vars(made), **own, "name_or_path": name}


def _is_replaced(cls: type, name: str) -> bool:
    return inspect.isfunction(getattr(cls, name, None)) or name == "SPECIAL_TOKENS_ATTRIBUTES"


def _special_tokens(state: State) -> State:
    """The special tokens, as a constructor takes them. Until 4.47 each was an attribute."""
    apart = {key[1:]: state[key] for key in state if key.startswith("_") and key.endswith("_token")}
    apart["additional_special_tokens"] = state.get("_additional_special_tokens")
    found = state.get("_special_tokens_map", apart)
    return {name: token for name, token in found.items() if token and type(token) is not bool}


def _added_tokens(state: State) -> dict[int, Any]:
    """The tokens that were added to a slow tokenizer, by id. Until 4.34 they were strings."""
    if "_added_tokens_decoder" in state:
        return dict(sorted(state["_added_tokens_decoder"].items()))
    named = _special_tokens(state)
    special = {str(t): t for t in (*named.pop("additional_special_tokens", ()), *named.values())}
    make, added = import_name("tokenizers", "AddedToken"), {}
    for number, text in sorted(state["added_tokens_decoder"].items()):
        given = special.get(text)  # a mere string took the spaces on both sides of it
        sides = {side: getattr(given, side, True) is not False for side in ("lstrip", "rstrip")}
        added[number] = make(text, special=text in special, **sides)
    return added


def _made_fast(stock: Any, state: State, settings: State) -> Any:
    """Make a fast tokenizer of a slow one's vocabulary."""
    basic = state.get("basic_tokenizer")
    if basic and "wordpiece_tokenizer" in state and not basic.never_split:
        parts: State = {"vocab": dict(state["vocab"])}
        options = "do_lower_case", "tokenize_chinese_chars", "strip_accents"
        parts |= {name: getattr(basic, name) for name in options}
    elif "bpe_ranks" in state and "byte_encoder" in state:
        merges = sorted(state["bpe_ranks"], key=state["bpe_ranks"].get)
        parts = {"vocab": state["encoder"], "merges": merges}
        parts |= {
            name: state[name] for name in ("add_prefix_space", "add_bos_token") if name in state
        }
    else:
        raise CannotUpgrade(_UNMATCHED)
    added = _added_tokens(state)
    made = stock(**parts, **settings, added_tokens_decoder=added)
    if any(made.convert_tokens_to_ids(str(token)) != number for number, token in added.items()):
        raise CannotUpgrade("its added tokens would get other ids")
    return made


def _in_python(stock: Any, state: State, settings: State) -> Any:
    """Give a tokenizer that is still written in Python what its base class now keeps."""
    if "sp_model" in state or "_added_tokens_decoder" not in state:
        raise CannotUpgrade(_UNMATCHED)
    made = object.__new__(stock)
    vars(made).update(state)
    import_name("transformers", "PythonBackend").__init__(made, **settings)
    made._update_trie()
    return made
