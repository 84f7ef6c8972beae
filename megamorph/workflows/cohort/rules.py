"""The ways in which commands select their cohorts differently."""

from dataclasses import dataclass, replace
from typing import Literal

type HeadSizeRule = Literal["on_request", "confound"]


@dataclass(frozen=True, kw_only=True)
class CohortRules:
    """The steps of `select_cohort` that only some commands take.

    Attributes
    ----------
    head_size
        "on_request" supplies the measured intracranial volume if it is named as a column. "confound" also makes head
        size a confound of volume-like features. A predictive model may use head size, as part of the anatomy.
    adjust_only_volumes
        In a set that mixes volumes with other measures, mark the volumes as the only ones to adjust for head size.
    impute_default_confounds
        Estimate the default confounds that a scan lacks. Otherwise such a scan is excluded.
    exclude_undecidable_controls
        Exclude the scans for which `controls` is neither true nor false, because they belong to neither group.
    exclude_missing_measures
        Drop the measures that many scans lack, and exclude the scans that lack another. Otherwise missing values are
        left for the model to impute.
    first_visit_only
        Include only each participant's earliest scan.
    keep_single_site
        Keep a named site column that has one site, by which a saved model recognizes scans from another.
    """

    head_size: HeadSizeRule = "on_request"
    adjust_only_volumes: bool = True
    impute_default_confounds: bool = True
    exclude_undecidable_controls: bool = False
    exclude_missing_measures: bool = False
    first_visit_only: bool = False
    keep_single_site: bool = False


# `fit`, `compare`, `weights`, `caricature` with a target, and `harmonise`.
PREDICTION_RULES = CohortRules(keep_single_site=True)
# `vbm` and `cluster`.
VOXELWISE_RULES = CohortRules(
    head_size="confound", exclude_undecidable_controls=True, exclude_missing_measures=True, first_visit_only=True
)
# The network's search has one design for all columns.
NETWORK_RULES = replace(VOXELWISE_RULES, adjust_only_volumes=False)
# Every scan is scored, whatever its visit or group. A z-score for an age that was estimated from the same features
# would hide the deviation.
NORMATIVE_RULES = CohortRules(head_size="confound", impute_default_confounds=False, exclude_missing_measures=True)
# `change` and `caricature` with modes, whose features do not scale with head size.
SIZE_INVARIANT_RULES = replace(VOXELWISE_RULES, head_size="on_request")
