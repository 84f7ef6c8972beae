"""The array data of a study: images, feature vectors and kernels, each verified by checksums when it is read."""
