"""The rules for what a shareable report may disclose, and the removal of IDs from its text."""

import re
from dataclasses import dataclass, replace

import pandas as pd

from megamorph._utils.disclosure import is_small_group
from megamorph.io.tables.columns import normalize_column_name
from megamorph.report.components import Block, Card, CardRow, ImageBlock, Paragraph, Section, SliceViewer, Table
from megamorph.storage.redaction import ID_PLACEHOLDER, WORD_PATTERN

_MIN_TEMPLATE_SCANS = 10  # an average of fewer scans resembles each of them too closely

# A stored figure has no flags for its content, so its name identifies it.
_FIGURES_OF_INDIVIDUALS = ("clusters", "z_scores")
_FIGURES_WITHOUT_ANATOMY = ("network",)

_MAX_COUNT_DIGITS = 5


@dataclass(frozen=True, kw_only=True)
class DisclosurePolicy:
    """What a report may show. A report that is not `shareable` may show everything."""

    shareable: bool

    @property
    def allows_individuals(self) -> bool:
        """Whether IDs, images and values of single participants may be shown, including minima and maxima."""
        return not self.shareable

    def allows_group(self, size: int) -> bool:
        """Return whether the statistics of a group of this size may be shown."""
        return not (self.shareable and is_small_group(size))

    def allows_template(self, n_scans: int) -> bool:
        """Return whether a template of `n_scans` of the study's scans may be shown. An imported one has none."""
        return not (self.shareable and 0 < n_scans < _MIN_TEMPLATE_SCANS)

    def allows_analysis_figure(self, name: str, *, has_hidden_background: bool) -> bool:
        """Return whether a stored figure may be shown, given whether its analysis's background image is withheld."""
        shows_hidden_anatomy = has_hidden_background and name not in _FIGURES_WITHOUT_ANATOMY
        return not (self.shareable and (name in _FIGURES_OF_INDIVIDUALS or shows_hidden_anatomy))


class IdRedactor:
    """Replaces scan and participant IDs in text that may quote the user, such as a `where` expression."""

    def __init__(self, phenotypes: pd.DataFrame) -> None:
        participant_ids = phenotypes["participant_id"].astype(str)
        self._ids = {*phenotypes.index, *participant_ids, *participant_ids.str.removeprefix("sub-")}
        self._casefolded_ids = {identifier.casefold() for identifier in self._ids}
        multiword_ids = (identifier for identifier in self._ids if not WORD_PATTERN.fullmatch(identifier))
        self._multiword_ids = sorted(multiword_ids, key=len, reverse=True)

    def redact_text(self, text: str) -> str:
        """Replace the IDs in `text`.

        Text that names the ID column is an expression, which may spell IDs in any letter case. In other text, short
        numbers are kept, because they are usually counts even if they equal an ID.
        """
        names_id_column = "participantid" in normalize_column_name(text)
        for identifier in self._multiword_ids:
            if names_id_column:
                text = re.sub(re.escape(identifier), ID_PLACEHOLDER, text, flags=re.IGNORECASE)
            else:
                text = text.replace(identifier, ID_PLACEHOLDER)

        def redact_word(match: re.Match[str]) -> str:
            word = match[0]
            if names_id_column:
                return ID_PLACEHOLDER if word.casefold() in self._casefolded_ids else word
            is_count = word.isdigit() and len(word) <= _MAX_COUNT_DIGITS
            return ID_PLACEHOLDER if word in self._ids and not is_count else word

        return WORD_PATTERN.sub(redact_word, text)

    def redact_section(self, section: Section) -> Section:
        """Return the title and the blocks of `section` without IDs."""
        return Section(self.redact_text(section.title), [self._redact_block(block) for block in section.blocks])

    def _redact_block(self, block: Block) -> Block:
        redact = self.redact_text
        match block:
            case Paragraph():
                return replace(block, text=redact(block.text), heading=redact(block.heading))
            case CardRow():
                return CardRow([Card(redact(label), value, redact(detail)) for label, value, detail in block.cards])
            case Table():
                header, *rows = [[redact(cell) for cell in row] for row in (block.header, *block.rows)]
                return Table(redact(block.caption), header, rows)
            case ImageBlock():
                return replace(block, name=redact(block.name), caption=redact(block.caption))
            case SliceViewer():
                data = block.data.copy()
                data["overlays"] = [
                    {**overlay, "name": redact(overlay["name"]), "caption": redact(overlay["caption"])}
                    for overlay in data["overlays"]
                ]
                return replace(block, data=data)
        raise TypeError(f"A shareable report cannot have a {type(block).__name__}.")
