import numpy as np
import pandas as pd
import pytest
from helpers import DATA, VIRTUAL

import labkit
from labkit.data.sources import digits

pytestmark = [pytest.mark.untimed, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
FRUIT = pd.DataFrame(
    {"grams": RNG.uniform(100, 900, 240).round(), "skin": RNG.choice(["rough", "smooth"], 240)}
)
FRUIT["fruit"] = np.where(FRUIT.skin == "rough", "lime", np.where(FRUIT.grams > 500, "melon", "plum"))
NEW = [{"skin": "smooth", "grams": 850}, {"skin": "smooth", "grams": 130}, {"skin": "rough", "grams": None}]


def test_a_loaded_run_predicts_as_it_validated():
    images = digits()
    run = labkit.train(model="lenet", validation=(images.x, images.y), epochs=1, cluster=VIRTUAL)
    loaded = labkit.load(run.path)
    assert (loaded.predict(images.x) == images.y).mean() == pytest.approx(run.accuracy)
    assert loaded.predict(images.x[:3].reshape(3, 64), scores=True).shape == (3, 10)
    with pytest.raises(labkit.DataError, match=r"shape \(1, 8, 8\)"):
        loaded.predict(np.zeros((3, 7)))


def test_a_run_of_the_first_format_predicts():
    assert labkit.load(DATA / "run-v1").predict(digits().x[:5], model=labkit.nn.mlp(hidden=4)).shape == (5,)


def test_a_table_gets_the_runs_own_encoding_scaling_and_class_names(tmp_path):
    FRUIT.to_csv(tmp_path / "fruit.csv", index=False)
    job = {"label": "fruit", "epochs": 10, "cluster": VIRTUAL}
    run = labkit.train(dataset=tmp_path / "fruit.csv", **job)
    assert "skin" in run.notes[0]
    assert labkit.load(run.path).predict(NEW).tolist() == ["melon", "plum", "lime"]
    assert (run.predict(tmp_path / "fruit.csv") == FRUIT.fruit).mean() > 0.9
    np.testing.assert_equal(labkit.train(dataset=FRUIT, **job).weights, run.weights)


def test_a_module_predicts_and_a_loaded_run_asks_for_it():
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 3))
    run = labkit.load(labkit.train(model=module, dataset=FRUIT, label="fruit", cluster=VIRTUAL).path)
    assert run.predict(pd.DataFrame(NEW), model=module).tolist() == ["melon", "plum", "lime"]
    with pytest.raises(labkit.ConfigError, match="give model= again"):
        run.predict(NEW)


def test_a_profile_has_nothing_to_predict_with():
    run = labkit.train(model=labkit.Profile("resnet18"), steps=1, cluster=VIRTUAL)
    with pytest.raises(labkit.ConfigError, match="trained a model on data"):
        run.predict([[1]])


def test_two_text_classes_suit_a_binary_loss_and_a_dataset_is_scaled_too():
    torch = pytest.importorskip("torch")
    x = RNG.normal(50, 10, (200, 1)).astype("float32")
    job = {"loss": torch.nn.BCEWithLogitsLoss(), "epochs": 5, "cluster": VIRTUAL}
    run = labkit.train(model=torch.nn.Linear(1, 1), dataset=(x, np.where(x[:, 0] > 50, "yes", "no")), **job)
    assert "The loss gets 0 for 'no' and 1 for 'yes'." in run.notes
    outputs = run.predict(torch.utils.data.TensorDataset(torch.tensor([[20.0], [80.0]])))
    assert outputs[0] < 0 < outputs[1]
