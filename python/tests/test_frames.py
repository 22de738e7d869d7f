"""DataFrames, and other rows whose columns have names."""

import numpy as np
import pandas as pd
import pytest
import shardwise


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count=120, seed=0):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(count, 2)), columns=["a", "b"])
    return frame.assign(y=2 * frame.a - 3 * frame.b + 1)


def linear(dataset, **options):
    return shardwise.train("linear", dataset, threads=1, **options)


def classifier(dataset, **options):
    return linear(dataset, epochs=20, **options)


@pytest.mark.parametrize("form", ["file", "frame", "pair", "dict"])
def test_columns_are_matched_by_name(form):
    frame, new = rows(), rows(5, seed=1)
    frame.to_csv("rows.csv", index=False)
    dataset = {
        "file": "rows.csv",
        "frame": frame,
        "pair": (frame[["a", "b"]], frame.y),
        "dict": frame.to_dict("list"),
    }
    model = linear(dataset[form])
    assert model.columns == ["a", "b"] == model.summary["columns"]

    turned = new[["b", "a"]]
    for given in [
        turned,
        turned.rename(columns=str.upper),
        turned.assign(remark="so so", gap=np.nan, y=0),
        turned.set_index("a"),
        turned.astype("Float64"),
        turned.to_dict("list"),
        turned.to_dict("records"),
        turned.to_records(),
        list(turned.itertuples()),
        [row for _, row in turned.iterrows()],
        new[["a", "b"]].to_numpy(),
        pd.DataFrame(new[["a", "b"]].to_numpy()),
    ]:
        assert model.predict(given) == pytest.approx(new.y.to_numpy(), abs=0.01)
    for row in [turned.iloc[0], turned.iloc[0].to_dict(), next(turned.itertuples())]:
        assert model.predict(row) == pytest.approx([new.y[0]], abs=0.01)
    for given in [new[["y", "b", "a"]], (turned, new.y), (new[["a", "b"]].to_numpy(), new.y)]:
        scores = model.evaluate(given)
        assert scores["samples"] == 5 and scores["rmse"] < 0.01


def test_what_cannot_be_matched_is_refused():
    frame = rows()
    model = linear(frame, steps=1)
    for given, kind, cause in [
        (frame[["b", "y"]], ValueError, "takes a column `a`, and it has only `b`, `y`"),
        (frame.rename(columns={"a": "c", "b": "d"})[["c", "d"]], ValueError, "takes a column `a`"),
        (frame[["a", "a", "b"]], ValueError, "two columns are named 'a'"),
        (frame.to_numpy(), ValueError, "3 columns, and the model takes `a`, `b`"),
        (frame.assign(b="so so"), ValueError, "column `b`: `so so` is not a number"),
        (frame.assign(b=pd.Timestamp("2020")), ValueError, "column `b`: `2020.* not a number"),
        ([{"a": 1, "b": 2}, {"a": 1, "b": "x"}], ValueError, "row 1, column `b`: `x` is not a"),
        ({"a": [1, 2], "b": [3]}, ValueError, "column 'b' has the shape"),
        ({"a": frame.a, "b": frame.b[::-1]}, ValueError, "two orders"),
    ]:
        with pytest.raises(kind, match=cause):
            model.predict(given)
    x = frame[["a", "b"]]
    for dataset, options, cause in [
        ((x.sort_values("a"), frame.y), {}, "two orders"),
        ((x, frame), {}, "y has 3 columns"),
        ((frame[["y"]], frame.y), dict(ignore="y"), "no column but the target"),
        (frame, dict(target="z"), "no column `z`; give `target` one of"),
        (frame, dict(inputs=["a", "y"]), "`y` is the target; take it from `inputs`"),
        ((x.to_numpy(), frame.y), dict(inputs=[1]), "'x0'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            linear(dataset, **options)


def test_any_label_names_a_column_and_an_array_has_none():
    frame = rows()
    for labels in [[0, 1], [2019, "1.5 m"], ['# "a",\tb', "NA"], [("a", 1), ("a", 2)]]:
        x = frame[["a", "b"]].set_axis(labels, axis=1)
        predicted = linear((x, frame.y)).predict(x.iloc[:, ::-1])
        assert predicted == pytest.approx(frame.y.to_numpy(), abs=0.01)

    model = linear((frame[["a", "b"]].to_numpy(), frame.y.to_numpy()))
    with pytest.warns(UserWarning, match="go by order"):
        assert model.predict(frame[["a", "b"]]) == pytest.approx(frame.y.to_numpy(), abs=0.01)
    line = linear((frame.a, 2 * frame.a.to_numpy()))
    assert line.predict(frame.a) == pytest.approx(2 * frame.a.to_numpy(), abs=0.01)
    with pytest.raises(ValueError, match="takes a column `a`"):
        line.predict(frame.b)


def test_ids_the_index_and_the_target_itself_are_no_inputs():
    frame = rows().set_axis(pd.RangeIndex(1900, 2020, name="year"))
    keyed = frame.assign(Id=range(120), ref=[f"P{row}" for row in range(120)])
    with pytest.warns(UserWarning, match="column 'y' of x is the target"):
        model = linear((keyed, keyed.y), steps=1)
    assert model.columns == ["a", "b"]
    with_ids = keyed.assign(ref=0).drop(columns="y").to_numpy()
    assert (model.predict(with_ids) == model.predict(frame)).all()

    assert linear((frame, frame.y), ignore="y").evaluate(rows(9, seed=1))["rmse"] < 0.01
    with pytest.warns(UserWarning, match="has y's name"):
        assert linear((frame, frame.y.shift(fill_value=0)), steps=1).columns == ["a", "b", "y"]

    messy = frame.assign(gap=np.nan, remark="so so")
    assert linear(messy, target="a", ignore=["gap", "remark"], steps=1).columns == ["b", "y"]
    chosen = linear(messy, target="y", inputs=pd.Index(["b", "year", "a"]))
    assert chosen.columns == ["b", "year", "a"]
    assert chosen.summary["coefficients"] == pytest.approx([-3, 0, 2], abs=0.01)
    messy.to_csv("rows.csv")
    assert linear("rows.csv", target="y", inputs=["b", "a"], steps=1).columns == ["b", "a"]
    assert linear(messy, target="y", ignore="gap").columns == ["a", "b", "remark"]


def test_codes_make_a_classifier_and_gaps_are_no_class():
    frame = rows()
    x, side = frame[["a", "b"]], (frame.a > 0).astype(int).rename("side")
    gaps, words = np.arange(120) % 4 == 0, side.map({0: "ant", 1: "bee"})
    for y, classes in [
        (side.mask(gaps), [0, 1]),
        (side.astype("Int64").mask(gaps), [0, 1]),
        (words.mask(gaps), ["ant", "bee"]),
        (words.mask(gaps).tolist(), ["ant", "bee"]),
        (words.mask(gaps, "?"), ["ant", "bee"]),
        ((side + 0.5).mask(gaps).astype("category"), [0.5, 1.5]),
    ]:
        model = classifier((x, y))
        assert model.classes == classes
        assert model.summary["train_samples"] + model.summary["val_samples"] == 90
        assert (model.predict(x) == np.take(classes, side)).mean() > 0.9
        assert model.evaluate((x, y))["accuracy"] == model.summary["val_accuracy"]
    large = side + 2**60
    assert classifier((x, large), task="classify").classes == [2**60, 2**60 + 1]
    assert linear((x, side), task="regress", steps=1).classes == []
    assert linear((x, np.arange(120) % 26), steps=1).classes == list(range(26))
    assert linear((x, (frame.y * 5 + 100).astype(int)), steps=1).classes == []


def test_rows_to_validate_on_are_matched_by_name_too():
    frame, other = rows().assign(Id=range(120))[["Id", "a", "b", "y"]], rows(30, seed=1)
    for given in [
        other[["y", "b", "a"]].assign(gap=np.nan),
        (other[["b", "a"]], other.y.to_numpy()),
    ]:
        summary = linear(frame, val_dataset=given).summary
        assert summary["val_samples"] == 30 and summary["val_rmse"] < 0.01
    with pytest.raises(shardwise.Error, match="takes a column `a`"):
        linear(frame, val_dataset=other[["b", "y"]])


def test_a_run_resumes_and_continues_from_reordered_columns():
    frame = rows()
    whole = linear(frame, epochs=20)
    with pytest.raises(ZeroDivisionError):
        linear(frame, epochs=20, out="run", on_step=lambda it: 1 / (it["step"] - 5))
    turned = frame[["y", "b", "a"]]
    resumed = shardwise.train(resume="run", dataset=turned)
    assert resumed.summary["coefficients"] == whole.summary["coefficients"]
    further = shardwise.train(whole, turned, steps=1, lr=0)
    assert further.summary["coefficients"] == whole.summary["coefficients"]
    assert further.summary["val_rmse"] < 0.01
    with pytest.raises(ValueError, match="stays so"):
        shardwise.train(whole, turned, ignore=["a"])


def test_the_target_is_found_among_the_inputs_without_its_name():
    frame = rows()
    with pytest.warns(UserWarning, match="column 'y' of x is the target"):
        assert linear((frame, frame.y.to_numpy()), steps=1).columns == ["a", "b"]


def test_one_column_does_not_stand_in_for_another():
    frame = rows().rename(columns={"a": "t", "b": "T"})
    model = linear(frame.reset_index(names="Id"), steps=1)
    with pytest.raises(ValueError, match="takes a column `T`"):
        model.predict(frame[["t"]])
    with pytest.raises(ValueError, match="could lack either the target"):
        model.predict(frame.to_numpy())
    with_id = frame[["t", "T"]].reset_index().to_numpy()
    assert (model.predict(with_id) == model.predict(frame)).all()
