"""The one rule for what a credential is: by the name that holds it, or by its form.

A false alarm stops a prediction, so a language model's ``PAD_TOKEN`` and a table's ``SORT_KEY``
must pass.
"""

import functools
import os
import re
from typing import Any

_FORMS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{20,}
      | (?:sk|xai|pplx|glpat|pypi|xox[abeprs])-(?=[\w-]*[A-Z0-9])[\w-]{20,}
      | (?:github_pat|[sr]k_live|[sr]k_test|wandb_v1|lsv2)_\w{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{30,} | ya29\.[\w-]{20,} | dapi[0-9a-f]{32}
      | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.
      | Bearer\ (?=[\w.~+/-]*[A-Z0-9])[\w.~+/-]{16,}
      | hooks\.slack\.com/services/\w
      | (?i:password|pwd|accountkey|api_?key|token|sig|signature)=(?!%s)[\w%+/.~!@#$^*-]{6,}
    )
    | ://[^\s/:@{}]*:(?!%s@)[^\s/@{}<]+@
    | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY
    """,
    re.VERBOSE | re.ASCII,
)
_SHORTEST_FORM = 12
_SHORTEST_VALUE = 8  # a shorter text may equal a variable's by chance
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"\b(\w*passw(or)?ds?|pwd|passphrase|secrets?|credentials?|creds|apikeys?|authorization)\b"
    r"|\b(api|access|private|auth|license|encryption|signing|account|subscription|master) keys?\b"
    r"|\b(api|access|auth|oauth|bearer|refresh|session|hf|hub|github|gitlab|slack|bot) ?token\b"
    r"|\b(db|database|smtp|ftp|admin|user) (pass|pw)$|\bauth$"
)
# A name with one of these endings tells about a credential, and holds none.
_ABOUT = re.compile(
    r"\b(env|var|names?|path|file|dir|url|uri|endpoint|header|field|col|column|label|prompt"
    r"|message|msg|pattern|re|regex|type|prefix|words|chars)$"
)
_OF_A_VOCABULARY = re.compile(
    r"\b(pad|padding|unk|unknown|oov|[bes]o[st]|cls|sep|mask|start|end|stop|blank|special|image"
    r"|video|audio|next|last|first|null|empty|space|split|delimiter) token$"
)
_TOKEN = re.compile(r"(?![a-z]+$|[A-Z]{1,9}$)[\w.:~+/=-]{6,}", re.ASCII)  # and not just a word
_RANDOM = re.compile(r"(?=(.*\d){3})(?=.*[A-Za-z])[A-Za-z0-9+/=-]{20,}")


def is_credential(name: Any, value: Any) -> bool:
    """Whether a value is a secret text. `name` is that of its variable or key, if it has one."""
    if not isinstance(value, str | bytes) or not value:
        return False
    text = value if isinstance(value, str) else value.decode("latin-1")
    if len(text) >= _SHORTEST_FORM and _FORMS.search(text):
        return True
    shape = _shape_for(name) if isinstance(name, str) else None
    return bool(shape and text != name and shape.fullmatch(text))


def names_a_credential(name: Any) -> bool:
    """Whether every text under this name is secret, whatever it looks like."""
    return isinstance(name, str) and _shape_for(name) not in (None, _TOKEN, _RANDOM)


def credentials_of_environment() -> set[str]:
    """The values of this process's secret variables, which are secret under any other name too."""
    found = (
        text for name, text in os.environ.items() if _shape_for(name) and is_credential(name, text)
    )
    return {text for text in found if len(text) >= _SHORTEST_VALUE and not os.path.isabs(text)}


def scrubbed(text: str) -> str:
    """A docstring without the lines that show a credential."""
    if not _FORMS.search(text):
        return text
    return "\n".join("" if _FORMS.search(line) else line for line in text.split("\n"))


@functools.lru_cache(maxsize=4096)
def _shape_for(name: str) -> re.Pattern[str] | None:
    """What a text under this name must look like to be a credential, or None if none is."""
    words = " ".join(_WORD.findall(name[:100])).lower()
    if _ABOUT.search(words):
        return None
    if _SECRET.search(words):
        return re.compile(".+", re.DOTALL)
    if re.search(r"\btoken$", words) and not _OF_A_VOCABULARY.search(words):
        return _TOKEN
    return _RANDOM if re.search(r"\bkey$", words) else None
