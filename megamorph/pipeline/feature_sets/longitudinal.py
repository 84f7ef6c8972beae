"""Feature sets of each participant's annual change, which are stored in the row of their first visit."""

from collections.abc import Sequence
from typing import Never, Self, override

import pandas as pd

from megamorph.exceptions import MegamorphError
from megamorph.pipeline.feature_sets.base import TemplateMapFeatureSet, VisitYearsFunction
from megamorph.storage.records import hash_values
from megamorph.storage.snapshot import Snapshot


class LongitudinalFeatureSet(TemplateMapFeatureSet):
    """A map of annual change. The description's `date` names the phenotype column that dates the visits.

    Its `method` is the version of the longitudinal registration, which version 1 did not record.
    """

    kind = "change"
    # As a default, it would exclude every participant with one visit, and leak the future into a prognosis.
    is_default = False

    @classmethod
    def from_date_column(cls, name: str, date_column: str, method_version: int) -> Self:
        method = {"method": method_version} if method_version > 1 else {}
        return cls(name, {"kind": cls.kind, "date": date_column, **method})

    @property
    def method_version(self) -> int:
        return int(self.description.get("method", 1))

    @override
    def require_table_input(self) -> Never:
        raise MegamorphError(
            f"The model uses annual change ({self.name!r}), which a table cannot supply. Process the visits with "
            "`Study.run`, giving the model as `template`, run `Study.change`, and pass that study to `Model.predict`."
        )

    @override
    def find_stale_scans(
        self, snapshot: Snapshot, scan_ids: Sequence[str], get_visit_years: VisitYearsFunction
    ) -> list[str]:
        years = get_visit_years(snapshot.phenotypes, self.description["date"])
        return [scan_id for scan_id in scan_ids if not self._is_current(snapshot, scan_id, years)]

    def _is_current(self, snapshot: Snapshot, scan_id: str, years: pd.Series) -> bool:
        """Return whether the visits behind a stored vector are all still usable and unchanged."""
        statuses = snapshot.scan_statuses
        if (record := snapshot.get_feature_set_record(self.name, statuses[scan_id])) is None:
            return False
        visit_ids = record.details["visits"]
        are_usable = all(
            visit_id in statuses and not statuses[visit_id].get_exclusion_reasons() for visit_id in visit_ids
        )
        return are_usable and record.input_hash == hash_visits(snapshot, years[visit_ids], self.method_version)


def hash_visits(snapshot: Snapshot, years: pd.Series, method_version: int) -> str:
    """Return the input hash of one participant's change, given the time in years of each visit by scan ID."""
    visits = [
        (snapshot.scan_statuses[str(scan_id)].input_hashes.get("register"), round(year, 6))
        for scan_id, year in years.items()
    ]
    return hash_values(method_version, visits)
