"""The bibliography of the methods section, keyed by first author and year."""

import re

_REFERENCES = {
    "Ashburner and Friston 2005": "Ashburner J, Friston KJ (2005). Unified segmentation. NeuroImage 26:839-851.",
    "Ashburner and Friston 2011": "Ashburner J, Friston KJ (2011). Diffeomorphic registration using geodesic shooting "
    "and Gauss-Newton optimisation. NeuroImage 55:954-967.",
    "Ashburner and Klöppel 2011": "Ashburner J, Klöppel S (2011). Multivariate models of inter-subject anatomical "
    "variability. NeuroImage 56:422-439.",
    "Davatzikos 2001": "Davatzikos C, Genc A, Xu D, Resnick SM (2001). Voxel-based morphometry using the RAVENS maps: "
    "methods and validation using simulated longitudinal atrophy. NeuroImage. PMID 11707092.",
    "Efron and Tibshirani 1997": "Efron B, Tibshirani R (1997). Improvements on cross-validation: the .632+ bootstrap "
    "method. Journal of the American Statistical Association 92:548-560.",
    "Fan 2007": "Fan Y, Shen D, Gur RC, Gur RE, Davatzikos C (2007). COMPARE: classification of morphological patterns"
    " using adaptive regional elements. IEEE Transactions on Medical Imaging 26:93-105.",
    "Filipovych 2011": "Filipovych R, Resnick SM, Davatzikos C (2011). Semi-supervised cluster analysis of imaging "
    "data. NeuroImage 54:2185-2197.",
    "Fonov 2011": "Fonov V, Evans AC, Botteron K, Almli CR, McKinstry RC, Collins DL (2011). Unbiased average "
    "age-appropriate atlases for pediatric studies. NeuroImage 54:313-327.",
    "Haufe 2014": "Haufe S, Meinecke F, Görgen K, et al. (2014). On the interpretation of weight vectors of linear "
    "models in multivariate neuroimaging. NeuroImage 87:96-110.",
    "Herskovits 2004": "Herskovits EH, Peng H, Davatzikos C (2004). A Bayesian morphometry algorithm. IEEE "
    "Transactions on Medical Imaging.",
    "Johnson 2007": "Johnson WE, Li C, Rabinovic A (2007). Adjusting batch effects in microarray expression data using"
    " empirical Bayes methods. Biostatistics 8:118-127.",
    "Klein and Tourville 2012": "Klein A, Tourville J (2012). 101 labeled brain images and a consistent human cortical "
    "labeling protocol. Frontiers in Neuroscience 6:171.",
    "Manera 2020": "Manera AL, Dadar M, Fonov V, Collins DL (2020). CerebrA, registration and manual label correction "
    "of Mindboggle-101 atlas for MNI-ICBM152 template. Scientific Data 7:237.",
    "Rasmussen and Williams 2006": "Rasmussen CE, Williams CKI (2006). Gaussian Processes for Machine Learning. MIT "
    "Press.",
    "Smith and Nichols 2009": "Smith SM, Nichols TE (2009). Threshold-free cluster enhancement: addressing problems of"
    " smoothing, threshold dependence and localisation in cluster inference. NeuroImage 44:83-98.",
    "Varol 2017": "Varol E, Sotiras A, Davatzikos C (2017). HYDRA: revealing heterogeneity of imaging and genetic "
    "patterns through a multiple max-margin discriminative analysis framework. NeuroImage 145:346-364.",
    "Wang 2010": "Wang Y, Fan Y, Bhatt P, Davatzikos C (2010). High-dimensional pattern regression using machine "
    "learning: from medical images to continuous clinical variables. NeuroImage. PMID 20056158.",
}


def find_cited_references(text: str) -> list[str]:
    """Return the full reference of each work that `text` cites, in alphabetical order."""
    normalized_text = re.sub(r" et al\.?|[,(]", "", text)
    return sorted(reference for citation, reference in _REFERENCES.items() if citation in normalized_text)
