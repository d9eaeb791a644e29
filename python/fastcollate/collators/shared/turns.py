"""Guesses how a chat template marks the roles that the user named no template for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fastcollate import _native
from fastcollate.base.protocols import TextTokenizer
from fastcollate.collators.shared.spelling import Speller

_ASSISTANT = re.compile(rb"assistant|response|model|gpt", re.IGNORECASE)
_ROLES = (b"user", b"human", b"system", b"tool", b"function", b"observation")
# Tokens such as `<|user|>`, `<tool_response>` and `[TOOL_RESULTS]`. A tool call is the assistant's.
_ROLE_TOKEN = re.compile(
    rb"\W*(user|system|developer|observation|tool|tool[\W_]+(response|result|output)s?(\W+begin)?)\W*",
    re.IGNORECASE,
)


def other_turns(tokenizer: TextTokenizer, speller: Speller, response: bytes) -> _native.OtherTurns:
    """Builds a finder of other roles' turns. `response` is the response template's bytes."""
    ids = list(getattr(tokenizer, "added_tokens_decoder", None) or ())
    added = [speller.spell_ids([index]).strip() for index in ids]
    markers = [token for token in added if _ROLE_TOKEN.fullmatch(token) and not token.isalpha()]
    # `<|im_start|>` opens every turn, whatever role follows it.
    template = response.strip()
    openers = [token for token in added if token and template.startswith(token)]
    if not openers:
        markers += _with_other_roles(template)
    elif (opener := max(openers, key=len)) != template and not _ASSISTANT.search(opener):
        markers += [opener] if _ASSISTANT.match(template[len(opener) :].lstrip()) else []
    return speller.spelling.other_turns(markers, ids)


def _with_other_roles(template: bytes) -> Iterator[bytes]:
    """Yields the template with other roles in it: `### Assistant:` gives `### Tool:` and so on.

    A template that is only a role's name yields nothing, since such words are common in text.
    """
    if (found := _ASSISTANT.search(template)) is None or template.isalpha():
        return
    before, name, after = template[: found.start()], found[0], template[found.end() :]
    for role in _ROLES:
        cased = role.upper() if name.isupper() else role.title() if name.istitle() else role
        yield (before or b"\n") + cased + after
