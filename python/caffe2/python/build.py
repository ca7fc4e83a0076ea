"""How this build of Caffe2 was configured."""

CAFFE2_NO_OPERATOR_SCHEMA = False
build_options: dict[str, str] = {}
