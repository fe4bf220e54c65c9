"""Each image experiment, on tiny generated files in the data sets' published formats."""

import gzip
import pickle
import shutil

import numpy as np
import pytest
import scipy.io
import torch

import gpytorch_degp as degp

torchvision = pytest.importorskip("torchvision")

from examples.benchmarks.common import Results  # noqa: E402
from examples.benchmarks.images import ablations, cifar, fashion_mnist, networks, weight_sharing  # noqa: E402
from examples.benchmarks.images import data as image_data  # noqa: E402
from examples.benchmarks.images import runs as image_runs  # noqa: E402

COUNT = 20
LABELS = np.arange(COUNT) % 10
TINY = "--epochs 1 --members 2 --prior-samples 1 --train-size 8 --validation-size 2 --test-size 4 --quiet"
TINY_CIFAR = "--network resnet8 --prior-depth 8"


def pixels(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, dtype=np.uint8)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", pixels(COUNT, 28, 28)), ("labels-idx1", LABELS)):
            write(root / f"fashion-mnist/{prefix}-{name}-ubyte.gz", gzip.compress(idx(array)))
            write(root / f"MNIST/raw/{prefix}-{name}-ubyte", idx(array // 2))
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {"data": pixels(COUNT, 3072), "labels": LABELS.tolist()}
        write(root / "cifar-10-batches-py" / name, pickle.dumps(batch, protocol=2))
    write(root / "cifar-10-batches-py/batches.meta", pickle.dumps({"label_names": list("abcdefghij")}))
    for name in ("train", "test"):
        batch = {"data": pixels(COUNT, 3072), "fine_labels": (11 * LABELS).tolist()}
        write(root / "cifar-100-python" / name, pickle.dumps(batch, protocol=2))
    scipy.io.savemat(root / "test_32x32.mat", {"X": pixels(32, 32, 3, COUNT), "y": LABELS[:, None] + 1})
    for folder in (root / "CIFAR-10-C", root / "CIFAR-100-C"):
        folder.mkdir()
        np.save(folder / "labels.npy", LABELS.astype(np.uint8))
        np.save(folder / "fog.npy", pixels(COUNT, 32, 32, 3))
    images = pixels(COUNT, 32, 32, 3)
    np.savez(root / "cifar10_subset.npz", x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)
    return root


@pytest.fixture
def run(data_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, options):
        command.main([*options.split(), *TINY.split(), "--data-dir", str(data_dir), "--out", str(tmp_path)])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("name", "kind"), [("mnist", "MNIST"), ("cifar10", "CIFAR10"), ("svhn", "SVHN")])
def test_files_are_read_as_torchvision_reads_them(data_dir, monkeypatch, name, kind):
    kind = getattr(torchvision.datasets, kind)
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    split = {"split": "test"} if name == "svhn" else {"train": False}
    expected = kind(data_dir, transform=torchvision.transforms.PILToTensor(), **split)
    images = image_data.load(name, [data_dir], train=False)
    assert torch.equal(images.x, torch.stack([x for x, _ in expected]))
    assert images.y.tolist() == [y for _, y in expected]


def test_missing_data_is_downloaded_or_named(data_dir, tmp_path, monkeypatch):
    def download(root, **_):
        shutil.copytree(data_dir, root)

    def offline(root, **_):
        raise RuntimeError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", offline)
    with pytest.raises(FileNotFoundError, match=r"--data-dir.*no route"):
        image_data.load("cifar10", [], train=True)
    with pytest.raises(FileNotFoundError, match="CIFAR-10-C"):
        image_data.find_cifar_c("cifar10", [])
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", download)
    assert len(image_data.load("cifar10", [], train=True).y) == 5 * COUNT


def test_fashion_mnist_compares_four_methods_and_resumes(run, tmp_path, monkeypatch):
    first = run(fashion_mnist, "")
    assert all(name in first for name in ("DE-GP", "Plain ensemble", "Regularised", "Anchored"))
    assert (tmp_path / "fashion-mnist_lenet_uncertainty.png").exists()
    monkeypatch.setattr(torch.optim.SGD, "step", lambda *_: pytest.fail("It trained again."))
    assert run(fashion_mnist, "") == first
    (tmp_path / "runs.jsonl").unlink()  # Now it has only the checkpoints.
    assert run(fashion_mnist, "--methods degp").strip() in first


def test_tuning_reads_no_test_image(run, monkeypatch):
    def load(name, data_dirs, *, train):
        assert train and name == "fashion-mnist"
        return image_data.load(name, data_dirs, train=train)

    monkeypatch.setattr("examples.benchmarks.images.task.load", load)
    assert "uncalibrated" in run(fashion_mnist, "--preset cpu --no-mixed-precision --tune --methods degp")


@pytest.mark.parametrize("options", ["", "--dataset cifar100 --methods degp"])
def test_cifar_with_svhn_and_published_corruptions(run, tmp_path, options):
    assert "Severity" in run(cifar, f"{TINY_CIFAR} {options}")
    for result in Results(tmp_path / "runs.jsonl").select():
        assert [(entry["kind"], entry["severity"]) for entry in result["corrupted"]] == [
            ("fog", s) for s in range(1, 6)
        ]


@pytest.mark.parametrize(
    "options",
    [
        "--preset frozen",
        "--preset fine-tuned --corruptions none",
        "--preset fine-tuned --corruptions none --prior-on pixels",
        f"--preset short {TINY_CIFAR} --corruptions none",
    ],
)
def test_the_subset_with_held_out_classes(run, tmp_path, options):
    weights = tmp_path / "weights.safetensors"
    pytest.importorskip("safetensors.torch").save_file(torchvision.models.resnet18().state_dict(), weights)
    assert "DE-GP" in run(cifar, f"{options} --methods degp --no-mixed-precision --resolution 32 --weights {weights}")
    weights.unlink()


def test_weight_sharing_leaves_out_the_anchored_ensemble(run):
    table = run(weight_sharing, f"{TINY_CIFAR} --corruptions none")
    assert "Regularised" in table and "Anchored" not in table


@pytest.mark.parametrize(
    ("setting", "values", "trainings"),
    [
        ("kl-weight", [0.0, 0.5], 3),
        ("weight-penalty", [0.0, 0.5], 3),
        ("prior-depth", [8, 14], 3),
        ("members", [2, 3], 4),
    ],
)
def test_ablations_vary_one_setting_and_reuse_the_baselines(run, tmp_path, setting, values, trainings):
    options = "" if setting == "members" else f"{TINY_CIFAR} --corruptions none"
    run(ablations, f"{setting} --values {values[0]} {values[1]} --methods degp plain {options}")
    results = Results(tmp_path / "runs.jsonl")
    first, second = results.select(method="degp")
    assert [result[setting.replace("-", "_")] for result in (first, second)] == values
    assert first["nll"] != second["nll"]
    assert len(results.select()) == trainings


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (56, 0.85), (110, 1.73)])
def test_resnets_have_their_published_size(depth, millions):
    network = networks.resnet(depth)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.005)
    assert network(torch.randn(2, 3, 32, 32)).shape == (2, 10)


def test_temperature_scaling_finds_the_true_temperature():
    model = degp.baselines.DeepEnsemble(degp.Ensemble(torch.nn.Identity, 1))
    likelihood, logits = degp.TemperedSoftmaxLikelihood(4), 4 * torch.randn(4000, 4)
    labels = torch.distributions.Categorical(logits=logits / 2).sample()
    image_runs.fit_temperature(model, likelihood, logits, labels, batch_size=1000)
    assert likelihood.temperature.item() == pytest.approx(2, rel=0.1)
