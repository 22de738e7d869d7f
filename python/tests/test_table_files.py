"""One table in every format and spelling that pandas and Arrow save."""

import datetime
import decimal
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shardwise

ROWS = 150
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def rides():
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(4e7, size=ROWS), "s")
    inputs = {
        "pickup": start,
        "booked": start.normalize() - pd.to_timedelta(rng.integers(9, size=ROWS), "D"),
        "distance": rng.lognormal(size=ROWS).round(2),
        "riders": pd.array(rng.integers(1, 6, ROWS), "Int64"),
        "zone": rng.choice(["Old Town", "Café, north", 'The "Docks"', "two\nlines"], ROWS),
        "shared": pd.array(rng.random(ROWS) < 0.5, "boolean"),
    }
    frame = pd.DataFrame(inputs).mask(rng.random((ROWS, len(inputs))) < 0.1)
    frame.insert(0, "ride_id", np.arange(ROWS) + 7000)
    return frame.assign(fare=(3 * inputs["distance"] + rng.random(ROWS)).round(2))


def train(data, out):
    return shardwise.train("tabm", data, out=out, steps=5, threads=1, verbose=False)


def typed_by_arrow(frame, path):
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    cents = [None if it != it else decimal.Decimal(f"{it:.2f}") for it in frame.distance]
    columns = {
        "pickup": table["pickup"].cast(pa.timestamp("ns", "UTC")),
        "booked": table["booked"].cast(pa.date32()),
        "distance": pa.array(cents, pa.decimal128(20, 2)),
        "riders": table["riders"].cast(pa.uint8()),
        "zone": table["zone"].dictionary_encode(),
        "fare": table["fare"].cast(pa.float32()),
    }
    columns = {it: columns.get(it, table[it]) for it in table.column_names}
    stops = pa.array([[1, 2]] * ROWS)
    pq.write_table(pa.table({"stops": stops, **columns}), path, 40, compression="zstd")


def below_a_title(frame, path):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"About": ["Rides of 2019"]}).to_excel(book, sheet_name="Notes", index=False)
        frame.to_excel(book, sheet_name="Rides", startrow=3, startcol=1, index=False)
        book.sheets["Rides"]["A1"] = "Exported on"
        book.sheets["Rides"]["B1"] = datetime.date(2020, 1, 5)


def in_another_zone(frame):
    return frame.assign(pickup=frame.pickup.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"))


FORMS = {
    "plain.csv": lambda it, path: it.to_csv(path, index=False),
    "indexed.csv.gz": lambda it, path: it.to_csv(path, na_rep="NA"),
    "r.tsv": lambda it, path: it.to_csv(path, sep="\t", index_label=False, na_rep="NULL"),
    "german.csv": lambda it, path: it.to_csv(
        path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S", encoding="utf-8-sig"
    ),
    "american.csv": lambda it, path: it.assign(
        fare=it.fare.map("${:,.2f}".format), shared=it.shared.map({True: "Yes", False: "No"})
    ).to_csv(path, date_format="%m/%d/%y %I:%M:%S %p", encoding="utf-16", lineterminator="\r\n"),
    "zoned.csv": lambda it, path: in_another_zone(it).assign(zone=it.zone.str.upper()).to_csv(path),
    "plain.parquet": lambda it, path: it.to_parquet(path),
    "indexed.parquet": lambda it, path: it.set_index("ride_id").to_parquet(path, compression="lz4"),
    "spark.parquet": lambda it, path: it.to_parquet(
        path, compression="gzip", use_deprecated_int96_timestamps=True, data_page_version="2.0"
    ),
    "typed.parquet": typed_by_arrow,
    "plain.xlsx": lambda it, path: it.to_excel(path, index=False),
    "titled.xlsx": below_a_title,
}


@pytest.fixture(scope="module")
def run(rides, tmp_path_factory):
    return train(rides, tmp_path_factory.mktemp("rides") / "run")


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_weights_and_predictions_of_the_frame(name, rides, run, tmp_path):
    FORMS[name](rides, tmp_path / name)
    other = train(tmp_path / name, tmp_path / "run")
    assert other.columns == run.columns == list(rides.columns[1:-1])
    np.testing.assert_equal(other.weights(), run.weights())
    np.testing.assert_equal(run.predict(tmp_path / name), other.predict(rides))


def test_a_duration_is_the_same_in_text_in_parquet_and_in_a_frame(rides, tmp_path):
    frame = rides.assign(booked=rides.pickup - rides.booked)
    weights = train(frame, tmp_path / "run").weights()
    for name in "plain.csv", "plain.parquet":
        FORMS[name](frame, tmp_path / name)
        np.testing.assert_equal(train(tmp_path / name, tmp_path / f"of-{name}").weights(), weights)


def test_other_types_of_a_frame_change_nothing(rides, run, tmp_path):
    typed = in_another_zone(rides).astype({"zone": "category", "shared": object})
    for at, frame in enumerate([typed, pa.Table.from_pandas(rides)]):
        np.testing.assert_equal(train(frame, tmp_path / str(at)).weights(), run.weights())


def test_new_categories_gaps_and_another_order_are_predicted(rides, run):
    new = rides.head(3).assign(zone=["Airport", "Moon", None], distance=np.nan, booked=pd.NaT)
    values = run.predict(new[new.columns[::-1]])
    assert np.isfinite(values).all()
    np.testing.assert_equal(values, run.predict(new.assign(zone=["Sun", "Sun", "n/a"])))


def test_damaged_and_inflating_files_are_refused(rides, run, tmp_path):
    for name in "plain.parquet", "plain.xlsx":
        FORMS[name](rides, path := tmp_path / name)
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(shardwise.Error, match=f"{name}: it is truncated"):
            run.predict(path)
    FORMS["plain.xlsx"](rides, path := tmp_path / "huge.xlsx")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        with book.open("xl/filler.xml", "w") as part:
            for _ in range(1025):
                part.write(bytes(1 << 20))
    with pytest.raises(shardwise.Error, match="inflates past the limit"):
        run.predict(path)
