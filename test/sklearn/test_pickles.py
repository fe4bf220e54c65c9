import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from test.sklearn.helpers import typed

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_format_2_reads_its_columns_as_it_did_when_stored_again_and_updated():
    stored, x = pickle.loads(gzip.decompress((FIXTURES / "estimator_v2_cells.pkl.gz").read_bytes())), typed()
    later = x.assign(day=x["day"] + pd.Timedelta(hours=18), constant=9.0, wait=np.arange(40.0), rooms=np.arange(40) % 3)
    for regressor in (stored["regressor"], pickle.loads(pickle.dumps(stored["regressor"]))):
        np.testing.assert_allclose(regressor.predict_interval(later), stored["interval"], rtol=1e-6)
    regressor.partial_fit(x[:2], [0.0, 1.0]).partial_fit(x.assign(weight="9 kg"), np.arange(40.0))
    np.testing.assert_allclose(regressor.encode(later), stored["encoded"], rtol=1e-12, atol=1e-6)
    assert regressor.categories_["weight"][-1] == "9 kg"


def test_format_3_still_opens():
    stored, x = pickle.loads(gzip.decompress((FIXTURES / "estimators_v3.pkl.gz").read_bytes())), typed()
    regressor, classifier, later = stored["regressor"], stored["classifier"], x.assign(rooms=np.arange(40) % 3)
    np.testing.assert_allclose(regressor.predict_interval(later, exposure=2), stored["interval"], rtol=1e-5)
    np.testing.assert_allclose(classifier.predict_proba(later), stored["probabilities"], atol=1e-3)
    np.testing.assert_allclose(classifier.familiarity(later), stored["familiarity"], atol=0.03)
    assert classifier.partial_fit(x[:2], ["a", "b"]).n_samples_seen_ == 42
