"""EconML's doubly robust policy forest on the arrays of a file: `python econml_forest.py INPUT.npz OUTPUT.npy`.

It is a script of its own because EconML has no build for Python 3.15.
"""

import sys

import numpy as np
from econml.policy import DRPolicyForest
from lightgbm import LGBMRegressor
from sklearn.dummy import DummyClassifier

arrays = np.load(sys.argv[1])
regression = LGBMRegressor(num_leaves=15, n_estimators=40, n_jobs=1, verbose=-1)
forest = DRPolicyForest(model_regression=regression, model_propensity=DummyClassifier(), n_jobs=1, random_state=0)
forest.fit(arrays["rewards"], arrays["actions"], X=arrays["train"])
np.save(sys.argv[2], forest.predict(arrays["test"]))
