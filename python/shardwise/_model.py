"""A trained model."""

import json
import os
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._arrays import as_numbers
from ._columns import has_labels
from ._data import Data, NamedRows, lend, parts_of
from ._tables import Tables, labels_of

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | ArrayLike | NamedRows

TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "U8": "u1",
    "BOOL": "?",
}


class Model:
    """A run's folder, a pretrained model's folder or a Hugging Face id.

    Each call reads the weights anew, so give `predict` many inputs at once. Keyword arguments are
    the flags of the command of the same name, such as `batch_size`, `precision` or `device`.
    """

    def __init__(self, run: str | os.PathLike[str]) -> None:
        description = _native.describe(run)
        self.path: Path = Path(run).resolve() if os.path.exists(run) else Path(run)
        self.architecture: str = description["model"]
        self._schema = _native.schema_of(run)
        self._of_texts: bool = description["kind"] == "sentences"
        #: The columns that a model of a table takes, in order.
        self.columns: list[str] = list(self._schema["inputs"]) if self._schema else []
        labels = labels_of(description["classes"], of_table=self._schema is not None)
        self._label_of = dict(zip(description["classes"], labels, strict=True))
        #: A classifier's classes. Numbered ones are integers, in rising order.
        self.classes: list[Any] = (
            sorted(labels) if labels and isinstance(labels[0], int) else labels
        )
        output_of = {label: output for output, label in enumerate(labels)}
        self._outputs = [output_of[label] for label in self.classes]
        self._weight_files = [Path(file).absolute() for file in description["weights"]]

    def predict(self, inputs: Inputs, **options: object) -> NDArray[Any]:
        """The class or value of each image, row or text: of files, folders, arrays or a DataFrame.

        A folder's files come in the order of their paths, and `predictions` names them.
        With `out="FILE.csv"` they are written there, and the result is empty.
        Columns that have names are matched to `columns` by them, and those of an array by order.
        To a model of sentences a string is a text, and a file is a `Path`.
        """
        predictions = self.predictions(inputs, **options)
        return np.array([it["value"] if "value" in it else it["label"] for it in predictions])

    def predictions(self, inputs: Inputs, **options: object) -> list[dict[str, Any]]:
        """As `predict`, with what each is of: the records of `predict --json`, such as `file`."""
        given = self._lend(inputs)
        predictions = _native.predict(self.path, given, options) if given else []
        for it in predictions:
            if "label" in it:
                it["label"] = self._label_of[it["label"]]
            if "probabilities" in it:
                it["probabilities"] = [it["probabilities"][output] for output in self._outputs]
        return predictions

    def probabilities(self, inputs: Inputs, **options: object) -> NDArray[np.float32]:
        """For each input, the probability of each of `classes`."""
        if not self.classes:
            raise ValueError("this model is no classifier")
        given, options = self._lend(inputs), options | {"probabilities": True}
        predictions = _native.predict(self.path, given, options) if given else []
        rows = np.array([it["probabilities"] for it in predictions], np.float32)
        return rows.reshape(-1, len(self.classes))[:, self._outputs]

    def generate(
        self, prompt: str = "", *, on_text: Callable[[str], object] | None = None, **options: object
    ) -> str:
        """Continues `prompt`, or replies with `chat=True`. `on_text` gets the text as it comes."""
        callbacks = {"text": on_text} if on_text else {}
        return str(_native.generate(self.path, prompt, options, callbacks)["text"])

    def evaluate(self, dataset: Data | None = None, **options: object) -> dict[str, Any]:
        """The scores on a data set, without samples that were trained on unless `all=True`.

        They are `loss`, `samples`, and for a classifier `accuracy`, `balanced_accuracy` and
        `per_class`: a list of each one's `label`, `samples`, `precision`, `recall` and `f1`.
        """
        whole, validation = parts_of(dataset)
        data = lend(validation or whole, Tables(self._schema, of_texts=self._of_texts))
        scores = _native.evaluate(self.path, data, options)
        for row in scores.get("per_class", []):
            row["label"] = str(self._label_of.get(row["label"], row["label"]))
        return scores

    def export(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes it as an ONNX file, and gives that file's `inputs`, `outputs` and `bytes`."""
        return _native.export(self.path, path)

    def weights(self) -> dict[str, NDArray[Any]]:
        """Copies of the weights, with PyTorch's names and layouts."""
        return {name: array for file in self._weight_files for name, array in _read(file).items()}

    def _lend(self, inputs: Inputs) -> list[str | os.PathLike[str] | _native.Data]:
        """Empty if there is nothing to predict."""
        given: Any = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        is_list = isinstance(given, list | tuple) and not has_labels(given)
        file = os.PathLike if self._of_texts else str | os.PathLike
        if len(given) == 0 or is_list and isinstance(given[0], file):
            return list(given) if is_list else []
        if not self._schema and not self._of_texts:
            return [_native.Data.unlabelled_images(as_numbers(given, "images"))]
        rows = Tables(self._schema, of_texts=self._of_texts).lend_inputs(given)
        return [rows] if rows else []

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<shardwise {self.architecture} at {str(self.path)!r}>"

    def _repr_html_(self) -> str | None:
        report = self.path / "report.html"
        if not report.exists():
            return None
        # The frame keeps the report's styles out of the notebook.
        page = escape(report.read_text(encoding="utf-8"))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'


def load(run: str | os.PathLike[str]) -> Model:
    """Opens a run's folder, a pretrained model's folder or a Hugging Face id."""
    return Model(run)


def _read(path: Path) -> dict[str, NDArray[Any]]:
    """The tensors of a safetensors file that is known to be whole."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, tensor in header.items():
        first, end = tensor["data_offsets"]
        values = np.array(content[start + first : start + end]).view(TYPES[tensor["dtype"]])
        if tensor["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.reshape(tensor["shape"])
    return tensors
