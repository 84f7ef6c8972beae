"""The gain in a variable's K2 score from adding one discrete column to its parents."""

from functools import partial

import numpy as np
from scipy.special import gammaln

from megamorph._utils.jit import jit
from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.permutation import compute_permutation_p_values

_MAX_GAINS_PER_BATCH = 1 << 18


def compute_k2_gains(states: np.ndarray, n_states: int, labelings: np.ndarray, parent_states: np.ndarray) -> np.ndarray:
    """Return the increase in log K2 score from each column of `states`, with shape (n_labelings, n_columns).

    `parent_states` encodes each row's joint state of the existing parents. The rows of `labelings` are class labels,
    and may differ from each other only by a permutation within those joint states.
    """
    n_rows, n_columns = states.shape
    n_classes = int(labelings[0].max()) + 1
    log_factorials = gammaln(np.arange(n_rows + n_classes) + 1)
    gains = np.zeros((len(labelings), n_columns))
    for parent_state in np.unique(parent_states):
        rows = np.flatnonzero(parent_states == parent_state)
        # The one-hot codes omit state 0 and class 0, whose counts follow from the margins.
        state_one_hot = (states[rows, None] == np.arange(1, n_states, dtype=np.uint8)[:, None]).astype(np.float32)
        class_one_hot = (labelings[:, None, rows] == np.arange(1, n_classes)[:, None]).astype(np.float32)
        cell_counts = class_one_hot.reshape(-1, len(rows)) @ state_one_hot.reshape(len(rows), -1)
        cell_counts = cell_counts.reshape(len(labelings), n_classes - 1, n_states - 1, n_columns)
        state_counts = state_one_hot.sum(axis=0).astype(np.uint32)
        class_counts = np.bincount(labelings[0, rows], minlength=n_classes)
        _add_cell_log_factorials(cell_counts, state_counts, class_counts, log_factorials, gains)

        all_state_counts = np.vstack([len(rows) - state_counts.sum(axis=0, dtype=int), state_counts])
        log_prior = log_factorials[n_classes - 1]
        old_score = log_prior - log_factorials[len(rows) + n_classes - 1] + log_factorials[class_counts].sum()
        gains += (log_prior - log_factorials[all_state_counts + n_classes - 1]).sum(axis=0) - old_score
    return gains


def find_best_parent(
    states: ChunkedMatrix, n_states: int, labelings: np.ndarray, parent_states: np.ndarray
) -> tuple[int, float, float]:
    """Return the column with the largest gain for `labelings[0]`, that gain, and its p-value.

    The null distribution is the largest gain for each of the other labelings.
    """
    find_in_chunk = partial(_find_chunk_maxima, n_states, labelings, parent_states)
    chunk_gains, chunk_columns = states.map_chunks(find_in_chunk, "score voxels")
    max_gains = chunk_gains.max(axis=1)
    p_value = compute_permutation_p_values(max_gains[1:], max_gains[0])
    return int(chunk_columns[0, chunk_gains[0].argmax()]), float(max_gains[0]), float(p_value)


def _find_chunk_maxima(
    n_states: int, labelings: np.ndarray, parent_states: np.ndarray, states: np.ndarray, column_slice: slice
) -> np.ndarray:
    """Return the largest gain in a chunk and its column index, with shape (2, n_labelings, 1)."""
    batch_size = max(_MAX_GAINS_PER_BATCH // states.shape[1], 64)
    maxima = []
    for start in range(0, len(labelings), batch_size):
        gains = compute_k2_gains(states, n_states, labelings[start : start + batch_size], parent_states)
        maxima.append([gains.max(axis=1), column_slice.start + gains.argmax(axis=1)])
    return np.concatenate(maxima, axis=1)[..., None]


@jit
def _add_cell_log_factorials(
    cell_counts: np.ndarray,
    state_counts: np.ndarray,
    class_counts: np.ndarray,
    log_factorials: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` the log factorial of every cell of each class-by-state contingency table.

    `cell_counts` omits class 0 and state 0, which are derived from the margins `state_counts` and `class_counts`.
    """
    n_columns = cell_counts.shape[3]
    class0_counts = np.empty((cell_counts.shape[2], n_columns), np.uint32)
    state0_counts = np.empty(n_columns, np.uint32)
    for labeling in range(len(cell_counts)):
        total = out[labeling]
        class0_counts[:] = state_counts
        for label in range(len(class_counts) - 1, -1, -1):
            state0_counts[:] = class_counts[label]
            for state in range(len(class0_counts)):
                remaining = class0_counts[state]
                cells = cell_counts[labeling, label - 1, state].astype(np.uint32) if label else remaining.copy()
                for column in range(n_columns):
                    total[column] += log_factorials[cells[column]]
                    state0_counts[column] -= cells[column]
                    remaining[column] -= cells[column]
            for column in range(n_columns):
                total[column] += log_factorials[state0_counts[column]]
