"""Estimators for scikit-learn. They need the extra `sklearn`."""

import dataclasses
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from embedrock import checkpoint
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.dataset.splits import TENTH
from embedrock.data.sources.memory import InMemory
from embedrock.errors import InvalidArgumentError
from embedrock.models.model import Model
from embedrock.models.settings import Settings
from embedrock.models.stored import read_section
from embedrock.training.api import train

__all__ = ["Classifier", "Regressor"]

_LABEL, _WEIGHT = "(y)", "(sample_weight)"
_FROM_FIT = {"label", "labels", "positive", "weight", "item", "item_features"}
_OPTIONS = [field.name for options in (Settings, ColumnChoices) for field in dataclasses.fields(options)]
_KEYWORDS = [*(name for name in _OPTIONS if name not in _FROM_FIT), "decimal", "date_order", "device"]
_KEYWORDS += ["out", "init_model", "callback", "progress"]
# scikit-learn reads the parameters from the signature of `__init__`.
_Keywords: Any = dataclasses.make_dataclass(
    "_Keywords", [(name, Any, None) for name in _KEYWORDS], eq=False, repr=False, kw_only=True
)


class _Estimator(_Keywords, BaseEstimator):  # type: ignore[misc]
    model_: Model

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any, *, is_numeric: bool) -> Self:
        options = {name: value for name, value in self.get_params().items() if value is not None}
        label = _LABEL
        if self.init_model is not None:
            with checkpoint.reading(self.init_model) as reader:
                label, options["weight"] = read_section(reader)["label"]["name"], ""
        columns = self._columns(X, reset=True) | {label: y}
        if sample_weight is not None:
            columns[_WEIGHT] = column_or_1d(check_array(sample_weight, ensure_2d=False, input_name="sample_weight"))
            options["weight"] = _WEIGHT
            if not columns[_WEIGHT].any():
                raise InvalidArgumentError("Every sample weight is zero, so there is nothing to learn.")
        check_consistent_length(X, y, columns.get(_WEIGHT))
        if len(y) < TENTH:
            raise InvalidArgumentError(f"A tenth of the rows validates, so fit needs {TENTH}, but n_samples={len(y)}.")
        given = options.get("numeric", ())
        if is_numeric and self.init_model is None:
            options["numeric"] = [*([given] if isinstance(given, str) else given), label]
        self.model_ = train(columns, label=label, **options)
        return self

    def _predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(self._columns(X, reset=False))

    def _columns(self, X: Any, *, reset: bool) -> dict[str, Any]:
        """Name the columns of a frame as it does, and those of an array x0, x1 and so on."""
        if hasattr(X, "columns"):
            validate_data(self, X, skip_check_array=True, reset=reset)
            values = X.columns if isinstance(X, pa.Table) else [x for _, x in InMemory(X).columns()]
        else:
            X = np.array(X, object) if isinstance(X, list) else X  # else one string would turn all numbers to strings
            values = list(validate_data(self, X, dtype=None, ensure_all_finite=False, reset=reset).T)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)])
        return dict(zip(names, values, strict=False))  # which leaves out a frame's index

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Predicts one of two classes. `X` is a frame with columns of any kind, or an array.

    It takes the keywords of `er.train`, except `valid`, `test`, `resume` and those for files and for the label.
    None leaves one at its default.

    Attributes:
        model_: The `er.Model`, once it is fitted.
        classes_: The two classes, in the order of `predict_proba`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on `X` and `y`, of which a tenth validates. Return the estimator."""
        check_classification_targets(y := _vector(y, dtype=None))
        self.classes_, labels = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) != 2:
            found = "1 class" if count == 1 else f"{count} classes"
            raise InvalidArgumentError(f"Only binary classification is supported. y has {found}.")
        if (weights := np.asarray(sample_weight)).shape == labels.shape and len(set(labels[weights > 0])) == 1:
            raise InvalidArgumentError("Only one class has sample weights above zero, so there is nothing to learn.")
        return self._fit(X, labels, sample_weight, is_numeric=False)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return `[rows, 2]`: the probability of each class."""
        chances = self._predict(X)
        return np.stack([1 - chances, chances], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class of each row."""
        chosen = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[chosen])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts a number. It takes the same keywords and data as `Classifier`.

    Attributes:
        model_: The `er.Model`, once it is fitted.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on `X` and `y`, of which a tenth validates. Return the estimator."""
        return self._fit(X, _vector(y, dtype=np.float64), sample_weight, is_numeric=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return a float64 for each row."""
        return self._predict(X)


def _vector(y: Any, dtype: Any) -> np.ndarray:
    return np.asarray(check_array(column_or_1d(y, warn=True), dtype=dtype, ensure_2d=False, input_name="y"))
