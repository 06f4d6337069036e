import numpy as np
import pytest
import torch
from conftest import make_shape, save_array
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from pcpn_mae import lda, load


@pytest.mark.parametrize("count", [30, 300])  # fewer rows than columns, and more
def test_logits_match_scikit_learn(monkeypatch, count):
    monkeypatch.setattr(lda, "RIDGE", 0.25 / 40)
    labels = torch.arange(count) % 3
    x = torch.randn(count, 40).double() + torch.eye(3, 40)[labels]
    x = (x - x.mean(0)) / x.std(0, correction=0)
    head = lda.solve_lda(lda.Examples(x, x[:, :0], labels, labels), 3)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(x, labels)
    weight = np.linalg.solve(reference.covariance_ + 0.25 * np.eye(40), reference.means_.T)
    expected = x.numpy() @ weight - (reference.means_ * weight.T).sum(1) / 2
    assert np.allclose(head(x, x[:, :0]), expected, atol=1e-3)


def test_size_separates_classes_and_other_objects_are_unknown(cli):
    for label, (name, size) in enumerate({"marble": 0.01, "football": 0.1}.items()):
        for i in range(25):
            save_array(f"set/{name}/{i}.npy", size * make_shape("ball", 200, 100 * label + i))
    scores = cli.train("classify", "--data", "set", "--init", "tiny", "--out", "run")
    assert scores["recall"] == {"football": 100, "marble": 100}
    assert "chose --pose upright --use-size" in cli.stderr
    assert cli.eval("score", "run", "--data", "set") == scores | {"clouds": 10}
    assert cli.resume("classify", "run") == scores

    model = load("run", "cpu")
    known = model.predict([0.1 * make_shape("ball", 200, 500 + i) for i in range(20)])
    assert {p.label for p in known} == {"football"} and sum(p.unknown for p in known) <= 3
    noise, in_feet = np.random.default_rng(0).random((200, 3)) / 5, 0.33 * make_shape("ball", 200)
    assert all(p.unknown for p in model.predict([noise, 0.1 * make_shape("rod", 200), in_feet]))
