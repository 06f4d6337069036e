"""Masked autoencoders on point clouds that can pre-train on formulas alone.

    from pcpn_mae import fit_classifier, load
    features = load("tiny").embed([array, "scan.ply"])
    model = fit_classifier(clouds, labels, init="tiny")

The method's files can be imported from here too: `from pcpn_mae import models`.
"""

import data
import losses
import models
import patches
import pcpn
from pcpn_mae.api import Model, Prediction, load
from pcpn_mae.errors import UserError
from pcpn_mae.fitting import fit_classifier, fit_segmenter

__all__ = [
    "Model",
    "Prediction",
    "UserError",
    "data",
    "fit_classifier",
    "fit_segmenter",
    "load",
    "losses",
    "models",
    "patches",
    "pcpn",
]
