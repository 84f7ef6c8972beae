"""The cross-validation schemes, which split a task's labeled rows by participant or family."""

from dataclasses import dataclass

import numpy as np

from megamorph.exceptions import MegamorphError
from megamorph.learn.data.categorical import format_levels
from megamorph.learn.data.task import MIN_PARTICIPANTS, MIN_TRAINING_PARTICIPANTS, PredictionTask
from megamorph.learn.model_selection.splitters import (
    Split,
    make_bootstrap_splits,
    make_holdout_split,
    make_predefined_splits,
    make_stratified_group_folds,
    sample_groups,
)

CV_SCHEMES = ("kfold", "loo", "split-half", "bootstrap", "site")
DEFAULT_FOLD_COUNT = 10

_DEFAULT_REPEAT_COUNTS = {"kfold": 1, "split-half": 10, "bootstrap": 25}
_MIN_TRAINING_CLASS_SIZE = 2


@dataclass(frozen=True)
class CrossValidationScheme:
    """The options `cv`, `folds`, `repeats` and `seed` of `Study.fit`. None selects the default of the scheme."""

    name: str = "kfold"
    n_splits: int | None = None
    n_repeats: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in CV_SCHEMES:
            raise MegamorphError(f"`cv` must be one of {', '.join(CV_SCHEMES)}, not {self.name!r}.")
        if self.n_splits is not None and self.name != "kfold":
            raise MegamorphError(f"`folds` applies only to `cv='kfold'`, not to `cv={self.name!r}`.")
        if self.n_splits is not None and self.n_splits < 2:
            raise MegamorphError(f"`folds` must be at least 2, not {self.n_splits}.")
        if self.n_repeats is not None and self.name not in _DEFAULT_REPEAT_COUNTS:
            raise MegamorphError(
                f"`repeats` applies only to the schemes {', '.join(_DEFAULT_REPEAT_COUNTS)}, not to `cv={self.name!r}`."
            )
        if self.n_repeats is not None and self.n_repeats < 1:
            raise MegamorphError(f"`repeats` must be at least 1, not {self.n_repeats}.")

    def make_splits(self, task: PredictionTask) -> list[Split]:
        """Return the splits as row indices of `task`. If the task has a test set, that is the only split."""
        if task.test_mask is not None and (self.name != "kfold" or self.n_splits or self.n_repeats):
            raise MegamorphError(
                "A test set replaces cross-validation: give either `test`, or `cv`, `folds` and `repeats`, not both."
            )
        labeled_indices = task.labeled_indices
        splits = [
            (labeled_indices[train_indices], labeled_indices[test_indices])
            for train_indices, test_indices in self._split_labeled_rows(task)
            if len(test_indices)
        ]
        if not splits:
            raise MegamorphError(f"No row of the test set has a value of the target {task.target.name!r}.")
        for train_indices, test_indices in splits:
            _check_training_rows(task, train_indices, self._describe_test_rows(task, test_indices))
        return splits

    def _split_labeled_rows(self, task: PredictionTask) -> list[Split]:
        """Return the splits as indices into `task.labeled_indices`."""
        row_indices = task.labeled_indices
        groups, site_codes = task.group_ids[row_indices], task.site_codes[row_indices]
        if task.test_mask is not None:
            return [make_holdout_split(task.test_mask[row_indices], groups)]
        if self.name == "loo":
            return make_predefined_splits(groups, groups)
        if self.name == "site":
            if len(set(site_codes)) < 2:
                raise MegamorphError("`cv='site'` needs `site` to name a column with at least two sites.")
            return make_predefined_splits(site_codes, groups)
        strata, n_repeats = task.get_strata(row_indices), self.n_repeats or _DEFAULT_REPEAT_COUNTS[self.name]
        if self.name == "bootstrap":
            stratum = strata[0] if task.is_classification else np.zeros_like(site_codes)
            return make_bootstrap_splits(groups, stratum, n_splits=n_repeats, seed=self.seed)
        n_splits = 2 if self.name == "split-half" else self._choose_fold_count(task)
        return [
            split
            for seed in range(self.seed, self.seed + n_repeats)
            for split in make_stratified_group_folds(groups, strata, n_splits=n_splits, seed=seed)
        ]

    def _choose_fold_count(self, task: PredictionTask) -> int:
        """Return `n_splits` or its default, which may not exceed the size of the smallest class or of the cohort."""
        if class_sizes := task.count_class_participants(task.labeled_indices):
            smallest_class = min(class_sizes, key=lambda class_name: class_sizes[class_name])
            subject, participant_count = f"The class {smallest_class!r} of", class_sizes[smallest_class]
        else:
            subject, participant_count = "The target", task.count_participants(task.labeled_indices)
        if self.n_splits and self.n_splits > participant_count:
            raise MegamorphError(
                f"{subject} {task.target.name!r} has only {participant_count} participants, too few for "
                f"`folds={self.n_splits}`."
            )
        return self.n_splits or min(DEFAULT_FOLD_COUNT, participant_count)

    def _describe_test_rows(self, task: PredictionTask, test_indices: np.ndarray) -> str:
        if self.name == "site" and task.site_column:
            return f"the site {format_levels(task.phenotypes[task.site_column])[test_indices[0]]!r}"
        return "one fold" if task.test_mask is None else "the test set"


def subsample_split(task: PredictionTask, split: Split, fraction: float) -> Split | None:
    """Return `split` with about `fraction` of its training participants, or None if those are too few to train on."""
    train_indices, test_indices = task.select_reference_rows(split[0]), split[1]
    sample = sample_groups(task.group_ids[train_indices], task.get_strata(train_indices), fraction)
    train_indices = train_indices[sample]
    is_large_enough = task.count_participants(train_indices) >= MIN_PARTICIPANTS and all(
        class_size > _MIN_TRAINING_CLASS_SIZE for class_size in task.count_class_participants(train_indices).values()
    )
    return (train_indices, test_indices) if is_large_enough and np.ptp(task.targets[train_indices]) else None


def _check_training_rows(task: PredictionTask, train_indices: np.ndarray, test_description: str) -> None:
    name, participant_count = task.target.name, task.count_participants(train_indices)
    if participant_count < MIN_TRAINING_PARTICIPANTS:
        raise MegamorphError(
            f"Without {test_description}, only {participant_count} participants remain for training. "
            f"At least {MIN_TRAINING_PARTICIPANTS} are needed."
        )
    for class_name, class_size in task.count_class_participants(train_indices).items():
        if class_size < _MIN_TRAINING_CLASS_SIZE:
            raise MegamorphError(
                f"Without {test_description}, the class {class_name!r} of {name!r} has only {class_size} participants "
                f"for training. At least {_MIN_TRAINING_CLASS_SIZE} are needed."
            )
    if np.ptp(task.targets[train_indices]) == 0:
        raise MegamorphError(f"Without {test_description}, the target {name!r} is constant.")
