"""Principal component analysis of a matrix that does not fit in memory."""

from dataclasses import dataclass

import numpy as np

from megamorph.stats.chunked_matrix import ChunkedMatrix
from megamorph.stats.residualization import compute_column_sums_of_squares

_MAX_ROWS_FOR_EXACT_SOLVER = 1500
_N_POWER_ITERATIONS = 5


@dataclass(frozen=True)
class PrincipalComponents:
    """The leading principal components, in decreasing order of variance."""

    loadings: np.ndarray  # (n_columns, n_components), with unit-norm columns
    scores: np.ndarray  # the uncentered matrix times `loadings`
    explained_variance_ratio: np.ndarray


def compute_principal_components(
    matrix: ChunkedMatrix, n_components: int, fit_rows: np.ndarray | slice = slice(None)
) -> PrincipalComponents:
    """Fit at most `n_components` components to the rows `fit_rows`, and compute the scores of all rows.

    The Gram matrix is decomposed exactly for a small cohort, and by randomized power iteration for a large one.
    """
    n_rows = len(matrix.row_indices[fit_rows])

    def center_chunk(values: np.ndarray) -> np.ndarray:
        centered: np.ndarray = values[fit_rows] - values[fit_rows].mean(axis=0)
        return centered

    def multiply_gram_matrix(vectors: np.ndarray | None) -> np.ndarray:
        """Return the Gram matrix times `vectors`, or the Gram matrix itself for None."""

        def multiply_chunk(values: np.ndarray, _: slice) -> np.ndarray:
            centered = center_chunk(values)
            product: np.ndarray = centered @ (centered.T if vectors is None else centered.T @ vectors)
            return product

        return matrix.sum_chunks(multiply_chunk, "fit components")

    if n_rows <= _MAX_ROWS_FOR_EXACT_SOLVER:
        eigenvalues, eigenvectors = np.linalg.eigh(multiply_gram_matrix(None))
    else:
        product = np.random.default_rng(0).standard_normal((n_rows, 2 * n_components + 20))
        for _ in range(_N_POWER_ITERATIONS):
            subspace = np.linalg.qr(product)[0].astype(np.float32)
            product = multiply_gram_matrix(subspace)
        eigenvalues, eigenvectors = np.linalg.eigh(subspace.T @ product)
        eigenvectors = subspace @ eigenvectors
    n_components = min(n_components, int(np.count_nonzero(eigenvalues > 1e-6 * eigenvalues[-1])))
    leading_eigenvectors = eigenvectors[:, ::-1][:, :n_components].astype(np.float32)

    def project_chunk(values: np.ndarray, _: slice) -> np.ndarray:
        centered = center_chunk(values)
        return np.vstack([leading_eigenvectors.T @ centered, compute_column_sums_of_squares(centered)])

    *directions, sums_of_squares = matrix.map_chunks(project_chunk, "fit components")
    loadings = np.transpose(directions) / np.linalg.norm(directions, axis=1)
    # The sign of a component is arbitrary; making its largest loading positive keeps results reproducible.
    loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(n_components)])
    scores = matrix.multiply_by(loadings, "score components")
    explained_variance_ratio = scores[fit_rows].var(axis=0) * n_rows / sums_of_squares.sum(dtype=float)
    return PrincipalComponents(loadings, scores, explained_variance_ratio)
