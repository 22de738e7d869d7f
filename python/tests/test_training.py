import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import shardwise
import torch
import torchvision
from PIL import Image


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(count=96, side=8, dtype=np.uint8):
    """Class k has a bright channel k."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(0).integers(0, 128, (count, side, side, 3))
    pixels = noise + 127 * np.eye(3)[labels, None, None]
    return (pixels if dtype == np.uint8 else pixels / 128 - 1).astype(dtype), labels


def test_arrays_train_with_callbacks_and_predict():
    (x, y), steps, epochs = images(108), [], []
    parts = (x[:96], y[:96], x[96:], y[96:])
    run = shardwise.train(
        dataset=parts,
        epochs=5,
        batch_size=16,
        on_step=steps.append,
        on_epoch=epochs.append,
    )
    assert [it["step"] for it in steps] == list(range(1, 31)) and steps[-1]["loss"] < steps[0][
        "loss"
    ]
    assert len(epochs) == 5 and min(it["val_loss"] for it in epochs) == run.summary["val_loss"]

    model = shardwise.load(run.summary["out"])
    assert (model.predict(x) == y).all() and model.classes == [0, 1, 2]
    assert (model.predict(torch.from_numpy(x).permute(0, 3, 1, 2)) == y).all()
    assert model.evaluate(parts)["loss"] == pytest.approx(run.summary["val_loss"])
    Image.fromarray(x[1]).save("-one.png")
    assert model.probabilities("-one.png") == pytest.approx(model.probabilities(x[1:2]))
    assert run._repr_html_().startswith("<iframe sandbox") and "&lt;svg" in run._repr_html_()


def test_a_folder_is_predicted_in_the_order_of_its_paths(tmp_path):
    x, y = images()
    run = shardwise.train(dataset=(x, y), epochs=5, batch_size=16)
    (tmp_path / "new/more").mkdir(parents=True)
    files = ["new/a.ppm", "new/more/b.ppm", "new/z.ppm"]
    for name, image in zip(files, x, strict=False):
        (tmp_path / name).write_bytes(b"P6 8 8 255 " + image.tobytes())
    assert run.predict("new").tolist() == [0, 1, 2]
    found = [(it["file"], it["label"]) for it in run.predictions("new")]
    assert found == list(zip(files, [0, 1, 2], strict=True))
    assert len(run.predict("new", out="out.csv")) == 0
    assert (tmp_path / "out.csv").read_text().startswith("file,label,probability\nnew/a.ppm,0,")


def test_weights_load_into_the_torchvision_twin_which_predicts_the_same():
    x, y = images(48, side=32, dtype=np.float32)
    run = shardwise.train("resnet18", (x, y), steps=4, batch_size=8, lr=1e-4, verbose=False)
    twin = torchvision.models.resnet18(num_classes=3).eval()
    twin.load_state_dict({name: torch.from_numpy(it) for name, it in run.weights().items()})
    wanted = twin(torch.from_numpy(x).permute(0, 3, 1, 2)).softmax(1).detach().numpy()
    assert 0.001 < wanted.std(0).max() and run.probabilities(x) == pytest.approx(wanted, abs=1e-4)
    assert (run.predict(x) == wanted.argmax(1)).all()


def test_a_tables_target_decides_between_regression_and_classes():
    x = np.random.default_rng(0).normal(1000, 5, (400, 2)).round(3)
    y = 3 * x[:, 0] - x[:, 1] + 7
    line = shardwise.train("linear", (x, y))
    assert line.summary["coefficients"] == pytest.approx([3, -1], abs=1e-3)
    assert line.predict(x[:1]) == pytest.approx(y[:1], abs=0.01)
    for names in ([10, 9], ["1", "2.5"], ['low, "very"', "high"]):
        labels = np.array(names)[(y > np.median(y)).astype(int)]
        model = shardwise.train("linear", (x, labels.astype(object)))
        assert (model.predict(x.tolist()) == labels).mean() > 0.95
        assert model.classes == sorted(names)
        scored = model.evaluate((x, labels))["per_class"]
        assert {it["label"] for it in scored} == set(map(str, names))
        assert (np.take(model.classes, model.probabilities(x).argmax(1)) == model.predict(x)).all()


def test_integers_find_the_classes_that_a_stored_run_has_for_them(tmp_path):
    x, y = np.linspace(-1, 1, 60), np.arange(60) // 30 + 7
    rows = [f"{value},integer:{label}\n" for value, label in zip(x, y, strict=True)]
    (tmp_path / "rows.csv").write_text("x0,y\n" + "".join(rows))
    run = shardwise.train("linear", "rows.csv", task="classify", epochs=20, threads=1)
    assert run.classes == [7, 8]
    assert run.evaluate((x, y))["loss"] == pytest.approx(run.summary["val_loss"])


def test_text_and_tokens_train_and_text_streams_out(tmp_path):
    (tmp_path / "verse.txt").write_text("one two three, " * 300)
    run = shardwise.train(
        "gpt2-tiny", tmp_path / "verse.txt", steps=250, lr=1e-3, seq_len=16, batch_size=8
    )
    pieces = []
    text = run.generate("one two", max_tokens=11, temperature=0, on_text=pieces.append)
    assert text == " three, one" == "".join(pieces)
    tokens = np.frombuffer((tmp_path / "verse.txt").read_bytes(), np.uint8)
    assert run.evaluate()["loss"] == pytest.approx(run.summary["val_loss"])
    assert run.evaluate(tokens, all=True)["loss"] == pytest.approx(run.evaluate(all=True)["loss"])


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_and_a_callbacks_exception_keep_the_run(workers):
    options = dict(dataset=images(), steps=30, batch_size=16, threads=1, workers=workers)
    whole = shardwise.train(**options)
    assert whole.summary["workers"] == workers

    def interrupt(step):
        if step["step"] == 7:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as raised:
        shardwise.train(**options, out="run", on_step=interrupt)
    assert "shardwise.train(resume=" in raised.value.__notes__[0]
    with pytest.raises(shardwise.Error, match="give it again as `dataset`"):
        shardwise.train(resume="run")
    with pytest.raises(shardwise.Error, match="has changed"):
        shardwise.train(resume="run", dataset=images(95))
    with pytest.raises(ZeroDivisionError):
        shardwise.train(resume="run", dataset=images(), on_step=lambda it: 1 / (it["step"] - 20))
    steps = []
    # A switch that is off is no setting.
    resumed = shardwise.train(resume="run", dataset=images(), on_step=steps.append, nesterov=False)
    assert steps[0]["step"] == 21
    assert all((it == resumed.weights()[name]).all() for name, it in whole.weights().items())


def test_mistakes_are_named_as_python_spells_them():
    x, y = images()
    for options, kind, cause in [
        (dict(batchsize=3), ValueError, "no option `batchsize`; did you mean `batch_size`"),
        (dict(worker=2), ValueError, "did you mean `workers`"),
        (dict(shuffle=False), ValueError, "no option `shuffle`"),
        (dict(batch_size="many"), ValueError, '`batch_size`: .*"many"'),
        (dict(batch_size=0), ValueError, "^`batch_size` must be from 1"),
        (dict(epochs=-1), ValueError, "`epochs`: .*-1"),
        (dict(lr=np.nan), ValueError, "`lr` must be finite"),
        (dict(lr=object()), TypeError, "`lr` cannot be"),
        (dict(precision="f8"), ValueError, "`precision`: .*`bf16`"),
        (dict(workers=0), ValueError, "`workers` must be"),
        (dict(timeout=0), ValueError, "`timeout` must be"),
        (dict(transport="nccl"), ValueError, "transport=nccl .* device=cuda"),
        (dict(warmup=1, schedule="one-cycle"), ValueError, "`warmup` belongs to schedule=cosine"),
        (dict(seq_len=8, workers=2), ValueError, "^`seq_len` belongs"),
        (dict(resume="run", epochs=2), ValueError, "`resume` takes no `epochs`"),
        (dict(dataset="absent"), shardwise.Error, "absent: No such file"),
        # The user's own words are left as they are.
        (dict(dataset="--batch-size"), shardwise.Error, "^--batch-size: No such file"),
        (dict(dataset=(x, y[:5])), shardwise.Error, "x has 96 images, but y has 5"),
        (dict(dataset=(x, y), val_dataset=(x, -y)), ValueError, "validation data in memory: y"),
        (dict(dataset=(x[:0], y[:0])), ValueError, "is empty"),
        (dict(dataset=(x, y.astype(str))), TypeError, "y must hold numbers"),
        (dict(dataset=x), ValueError, "a tuple"),
        (dict(model="mlp", dataset=(x, y)), ValueError, "holds labelled images"),
        (dict(dataset=([[1], [1e200]], [1, 2])), ValueError, "row 1, column `x0`: 1e200 is past"),
        (dict(dataset=np.array([3, -1])), ValueError, "token -1 at position 1"),
    ]:
        with pytest.raises(kind, match=cause):
            shardwise.train(**options)
    with pytest.raises(shardwise.Error):
        shardwise.load(".")
    with pytest.warns(UserWarning, match="with `val_fraction`, the data's own") as warned:
        run = shardwise.train(steps=1, val_fraction=0.01, verbose=False)
    assert warned[0].filename == __file__
    with pytest.raises(ValueError, match="did you mean `batch_size`"):
        run.predict(x, batchsize=1)


@pytest.mark.parametrize("command", ["train", "eval", "predict", "generate"])
def test_every_flag_is_a_keyword(command):
    said = subprocess.check_output([sys.executable, "-m", "shardwise", command, "-h"], text=True)
    flags = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", said, re.M)) - {"help", "json"}
    call = {
        "train": lambda options: shardwise.train(**options),
        "eval": lambda options: shardwise._native.evaluate("run", None, options),
        "predict": lambda options: shardwise._native.predict("run", [], options),
        "generate": lambda options: shardwise._native.generate("run", "", options, {}),
    }[command]
    apart = {
        "dataset",
        "val-dataset",
        "resume",
        "restarts",
        "prompt",
        "inputs",
        "ignore",
        "target",
        "model",
    }
    assert len(flags - apart) > 4
    for keyword in (flag.replace("-", "_") for flag in flags - apart):
        # No option takes three switches, and only one that is known says so.
        with pytest.raises(ValueError, match=f"^`{keyword}`: "):
            call({keyword: [True] * 3})


def test_keywords_make_the_run_that_flags_make(tmp_path):
    x, y = images()
    np.savez("data.npz", x_train=x, y_train=y)
    flags = "--steps 4 --batch-size 16 --lr 0.01 --wd 0 --betas 0.8,0.9 --image-size 8x12 --seed 3 "
    flags += "--no-shuffle --augment shift-flip --precision bf16 --workers 2 --sync-every 2 "
    flags += "--compress topk:0.5 --threads 1 --optimizer adam -d data.npz -o by-flags"
    subprocess.check_call([sys.executable, "-m", "shardwise", "train", *flags.split()])
    run = shardwise.train(
        dataset=(x, y),
        steps=np.int64(4),
        batch_size=16,
        learning_rate=np.float64(0.01),
        wd=0,
        betas=(0.8, 0.9),
        image_size=(8, 12),
        seed=3,
        no_shuffle=np.True_,
        augment="shift-flip",
        precision="bf16",
        workers=2,
        sync_every=2,
        compress="topk:0.5",
        threads=1,
        optimizer="adam",
        out=tmp_path / "by-keywords",
        epochs=None,
    )
    other = shardwise.load("by-flags")
    ours, theirs = (json.loads((it.path / "config.json").read_text()) for it in (run, other))
    assert ours == theirs | {"dataset": "memory"}
    assert all((it == other.weights()[name]).all() for name, it in run.weights().items())


def test_the_package_is_the_command_and_imports_no_pytorch():
    command = [sys.executable, "-m", "shardwise"]
    said = subprocess.check_output([*command, *"train --steps 3 --workers 2 --json".split()])
    assert json.loads(said)["workers"] == 2
    assert subprocess.run([*command, "train", "--lr", "fast"]).returncode == 2
    subprocess.check_call(
        [sys.executable, "-c", "import shardwise, sys; assert 'torch' not in sys.modules"]
    )


def noise(count, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, 8)), random.normal(size=count)


def test_keywords_choose_the_weights_that_are_kept_and_when_to_stop():
    options = dict(model="mlp", dataset=noise(200), epochs=40, lr=0.01, threads=1, eval_every=4)
    rows = []
    best = shardwise.train(**options, on_epoch=rows.append).summary
    lowest = min(rows, key=lambda row: row["val_loss"])
    assert [row["step"] for row in rows][0] == 4 and lowest is not rows[-1]
    assert (best["best_step"], best["val_loss"]) == (lowest["step"], lowest["val_loss"])
    assert shardwise.train(**options, keep="last").summary["val_loss"] == rows[-1]["val_loss"]
    assert shardwise.train(**options, patience=2).summary["steps"] < best["steps"]


def test_keywords_choose_what_is_validated_on():
    (x, y), (other, values) = noise(400), noise(30, seed=1)
    options = dict(model="linear", epochs=10, threads=1)
    run = shardwise.train(dataset=(x, y), val_fraction=0.5, **options)
    assert 160 < run.summary["val_samples"] < 240
    assert run.evaluate((x, y))["samples"] == run.summary["val_samples"]
    assert run.evaluate((x, y), all=True)["samples"] == 400

    for data in [
        dict(dataset=(x, y), val_dataset=(other, values)),
        dict(dataset=(x, y, other, values)),
    ]:
        run = shardwise.train(**data, **options)
        assert (run.summary["train_samples"], run.summary["val_samples"]) == (400, 30)
        rmse = np.sqrt(np.mean((run.predict(other) - values) ** 2))
        assert run.summary["val_rmse"] == pytest.approx(rmse, rel=1e-4)
    with pytest.raises(ZeroDivisionError):
        shardwise.train(**data, **options, out="run", on_step=lambda it: 1 / (it["step"] - 5))
    assert shardwise.train(resume="run", **data).summary["val_rmse"] == run.summary["val_rmse"]

    pixels, labels = images()
    run = shardwise.train(
        dataset=(pixels[:60], labels[:60]), val_dataset=(pixels[60:], labels[60:]), steps=1
    )
    assert (run.summary["train_samples"], run.summary["val_samples"]) == (60, 36)


def test_each_class_is_scored():
    (x, y), (other, values) = noise(200), noise(90, seed=1)
    run = shardwise.train("linear", (x, x[:, 0] + y > 1), epochs=10, threads=1)
    truth, guesses = other[:, 0] + values > 1, run.predict(other)
    scores = run.evaluate((other, truth))
    recalls = [(guesses[truth == it] == it).mean() for it in (0, 1)]
    assert [it["recall"] for it in scores["per_class"]] == pytest.approx(recalls)
    assert scores["balanced_accuracy"] == pytest.approx(np.mean(recalls))


@pytest.mark.filterwarnings("error")
def test_going_on_from_a_trained_model_warns_of_nothing():
    options = dict(dataset=noise(2000), val_dataset=noise(500, seed=1), epochs=1, threads=1)
    first = shardwise.train(model="linear", out="first", **options)
    second = shardwise.train(model="first", **options)
    assert second.summary["start_val_loss"] == pytest.approx(first.summary["val_loss"])
