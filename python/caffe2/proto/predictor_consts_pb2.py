"""The names under which a predictor database keeps its parts, as the defaults of a message."""

from caffe2.proto._schema import define
from caffe2.python import predictor_constants

# The constants are listed in the order of the fields.
_CONSTANTS = [(name, value) for name, value in vars(predictor_constants).items() if name.isupper()]
_FIELDS = {number: f"optional string {name} {value}" for number, (name, value) in enumerate(_CONSTANTS, 1)}

define(globals(), "caffe2", {"PredictorConsts": _FIELDS})
