"""Mass-univariate general linear models with permutation inference."""
