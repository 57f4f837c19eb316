"""Writing C: initialisers, and users' text as strings, comments and parts of identifiers."""

import re
import unicodedata
from collections.abc import Iterable

from ocannlc.formats.errors import ConfigError, UnsupportedError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# With `_create`, `_destroy` or `_SUCCESS` after them, these are the C library's own names.
_TAKEN = frozenset({"cnd", "epoll", "exit", "memfd", "mtx", "pthread", "sem", "thrd", "timer", "tss"})
_LONGEST_WORD = 80


def is_usable_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name.lower() not in _TAKEN


def check_name(name: str) -> None:
    if name.lower() in _TAKEN:
        raise ConfigError(f"--name {name} would clash with names in the C library; choose another")
    if not is_usable_name(name):
        raise ConfigError(f"--name {name!r} must be a letter and then up to 63 letters, digits or _, all ASCII")


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def string(text: str) -> str:
    """A literal that is also safe in a comment: with no `*` it cannot end one, and with no `?` it has no trigraph."""
    if "\0" in text:
        raise UnsupportedError(f"a C string cannot hold the NUL in {text!r}")
    spelled = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\*?' else f"\\{byte:03o}" for byte in utf8(text))
    return f'"{"".join(spelled)}"'


def comment(text: str) -> str:
    """A line of ASCII that can neither end a comment nor start one."""
    return text.replace("*/", "* /").replace("/*", "/ *")


def record(*fields: object) -> str:
    return f"{{{', '.join(str(int(field) if isinstance(field, bool) else field) for field in fields)}}}"


def array(kind: str, items: Iterable[object]) -> str:
    """It ends in a zeroed item, because C has no empty arrays."""
    is_scalar = kind == "int64_t" or kind.endswith("*")
    return f"({kind} const[]){record(*items, 0 if is_scalar else record())}"


def word(text: str) -> str:
    """The letters and digits, without their accents, and with `_` for whatever lies between them."""
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "_".join(re.findall("[A-Za-z0-9]+", plain))[:_LONGEST_WORD].rstrip("_")


def distinct_words(names: Iterable[str]) -> list[str]:
    """In upper case. A name whose word is taken, or that has none, gets its position added."""
    words = [word(name).upper() for name in names]
    firsts = {found: position for position, found in reversed(list(enumerate(words))) if found}
    taken = set(firsts)
    for position, found in enumerate(words):
        if firsts.get(found) != position:
            while not found or found in taken:
                found = f"{found}_{position}".lstrip("_")
            taken.add(found)
            words[position] = found
    return words
