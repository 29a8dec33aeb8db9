"""Who is calling, and what they may do."""

import hashlib
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from grpc import StatusCode

from weighbridge.server.errors import Refusal, SetupError

MIN_TOKEN_LENGTH = 16
_CREDENTIALS = ("token", "token_sha256", "certificate")


class Right(StrEnum):
    READ = "read"
    WRITE = "write"
    RESET = "reset"
    QUARANTINE = "quarantine"
    ATTACH = "attach"


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    rights: frozenset[Right] = frozenset(Right)

    def require(self, right: Right, action: str) -> None:
        if right not in self.rights:
            held = ", ".join(sorted(self.rights)) or "none"
            message = f"{action} needs the right `{right}`, and caller {self.name} has: {held}"
            raise Refusal(StatusCode.PERMISSION_DENIED, message)


class Access:
    """The callers of an access file. Tokens are held as digests, so a lookup's timing tells nothing about them."""

    def __init__(self, tokens: Mapping[str, Caller], certificates: Mapping[str, Caller]) -> None:
        self._tokens = tokens
        self._certificates = certificates

    @property
    def has_certificates(self) -> bool:
        return bool(self._certificates)

    @classmethod
    def load(cls, path: Path) -> "Access":
        """No message quotes the file's values, since any of them may be a misplaced token."""
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise SetupError(f"cannot read the access file {path}: {error.strerror}") from None
        except ValueError as error:
            place = re.search(r"\(at [^()]*\)$", str(error))
            raise SetupError(f"the access file {path} is not TOML in UTF-8 {place[0] if place else ''}") from None
        callers = document.get("callers")
        if set(document) != {"callers"} or not isinstance(callers, dict) or not callers:
            raise SetupError(f"the access file {path} must hold [callers.NAME] tables, and nothing else")
        tokens: dict[str, Caller] = {}
        certificates: dict[str, Caller] = {}
        for name, table in callers.items():
            try:
                kind, credential, rights = _parse(table)
                known = certificates if kind == "certificate" else tokens
                if credential in known:
                    raise ValueError(f"has the same credential as {known[credential].name!r}")
            except ValueError as error:
                raise SetupError(f"in the access file {path}, caller {name!r} {error}") from None
            known[credential] = Caller(name, rights)
        return cls(tokens, certificates)

    def identify(self, authorization: str | None, certificate_names: Iterable[str] = ()) -> Caller:
        """A token comes before a certificate, and a wrong one is refused whatever the certificate."""
        if authorization is not None:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() == "bearer" and (caller := self._tokens.get(_digest(token.strip()))):
                return caller
            raise Refusal(StatusCode.UNAUTHENTICATED, "the daemon does not know this token")
        for name in certificate_names:
            if caller := self._certificates.get(name):
                return caller
        message = "the daemon needs a token (`authorization: Bearer TOKEN`) or a client certificate that it knows"
        raise Refusal(StatusCode.UNAUTHENTICATED, message)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _parse(table: Any) -> tuple[str, str, frozenset[Right]]:
    kinds = [kind for kind in _CREDENTIALS if isinstance(table, dict) and kind in table]
    if len(kinds) != 1 or set(table) != {kinds[0], "rights"}:
        raise ValueError(f"must have `rights` and exactly one of {', '.join(_CREDENTIALS)}")
    kind, value, rights = kinds[0], table[kinds[0]], table["rights"]
    if not isinstance(rights, list) or not all(right in list(Right) for right in rights):
        raise ValueError(f"must have a list of rights from: {', '.join(Right)}")
    if not isinstance(value, str) or not value:
        raise ValueError(f"must have a string for `{kind}`")
    if kind == "token":
        if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", value):
            raise ValueError(f"needs a token of at least {MIN_TOKEN_LENGTH} ASCII characters, with no spaces")
        value = _digest(value)
    elif kind == "token_sha256" and not re.fullmatch(r"[0-9a-f]{64}", value := value.lower()):
        raise ValueError("needs 64 hexadecimal digits for `token_sha256`")
    return kind, value, frozenset(map(Right, rights))
