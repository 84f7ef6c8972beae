"""The options that select a cohort. `fit`, `compare` and every analysis inherit them.

The command line imports this module at start-up, so it must import no third-party library.
"""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Self

from megamorph._utils.options import Option, coerce_to_tuples
from megamorph.workflows.options import ConfoundsOption, SiteOption, TableOption, WhereOption

type ControlsOption = Annotated[str | None, Option("An expression that selects the control rows.", metavar="EXPR")]
type DefaultConfoundsOption = Annotated[bool, Option("Adjust for age and sex, unless the target is one of them.")]

# The value of `site` or `family` that turns off its use, in any letter case.
NO_SITE = "none"


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    """The rows, covariates and reference group of a model or analysis."""

    site: SiteOption = None
    confounds: ConfoundsOption = ()
    default_confounds: DefaultConfoundsOption = True
    family: Annotated[
        str | None, Option("The column that identifies each family. By default, one such as family_id.", metavar="COL")
    ] = None
    where: WhereOption = None
    controls: ControlsOption = None
    table: TableOption = None
    positive: Annotated[str | None, Option("The class that counts as positive.", metavar="LEVEL")] = None

    def __post_init__(self) -> None:
        coerce_to_tuples(self, "confounds")

    @property
    def ignores_site(self) -> bool:
        return self.site is not None and self.site.lower() == NO_SITE

    @property
    def ignores_family(self) -> bool:
        return self.family is not None and self.family.lower() == NO_SITE

    def with_cohort_options(self, source: CohortOptions) -> Self:
        """Return a copy that selects the same cohort as `source`."""
        return replace(self, **{field.name: getattr(source, field.name) for field in fields(CohortOptions)})
