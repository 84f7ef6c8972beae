"""The features that megamorph computes from T1 scans."""

from typing import TYPE_CHECKING, override

import numpy as np

from megamorph.anatomy.features.registry import FEATURE_SPECS
from megamorph.geometry import Volume
from megamorph.pipeline.feature_sets.base import FeatureSet

if TYPE_CHECKING:  # Loads Numba.
    from megamorph.anatomy.registration.template import Template


class BuiltinFeatureSet(FeatureSet):
    """A feature of `megamorph.anatomy`, such as "momentum_8mm", which its name describes completely."""

    kind = "t1"
    is_on_template = True

    @property
    @override
    def is_image(self) -> bool:
        return self.name != "volumes"

    @property
    @override
    def is_volume_like(self) -> bool:
        return True

    @override
    def get_value_names(self) -> list[str]:
        return [] if self.is_image else list(FEATURE_SPECS[self.name].channels)

    @override
    def to_image(self, vector: np.ndarray, template: Template | None) -> Volume:
        if template is None:
            raise self._make_not_image_error()
        from megamorph.anatomy.features.extraction import unflatten_feature_vector  # Loads Numba.

        return unflatten_feature_vector(self.name, vector, template)
