"""Answers which blobs a net defines, without a walk over the net for each question."""

from caffe2.proto import caffe2_pb2


class BlobIndex:
    """An index over a `NetDef` that its owner may hand out to be edited."""

    def __init__(self, net: caffe2_pb2.NetDef) -> None:
        self._net = net
        self._rebuild()

    def _rebuild(self) -> None:
        self._writers: dict[str, int] = {}
        self._external: dict[str, int] = {}
        self._seen_operators = self._seen_inputs = 0
        self._trusted = True
        self._catch_up()

    def _catch_up(self) -> None:
        operators, inputs = self._net.op, self._net.external_input
        if len(operators) < self._seen_operators or len(inputs) < self._seen_inputs:
            self._rebuild()
        for position in range(self._seen_operators, len(operators)):
            self._writers.update(dict.fromkeys(operators[position].output, position))
        for position in range(self._seen_inputs, len(inputs)):
            self._external[inputs[position]] = position
        self._seen_operators, self._seen_inputs = len(operators), len(inputs)

    def distrust(self) -> None:
        """Notes that the net may have been changed in any way, and not only added to."""
        self._trusted = False

    def _known_external(self, name: str) -> bool:
        position = self._external.get(name)
        return position is not None and (self._trusted or self._net.external_input[position] == name)

    def _known_written(self, name: str) -> bool:
        position = self._writers.get(name)
        return position is not None and (self._trusted or name in self._net.op[position].output)

    def _holds(self, name: str, or_written: bool) -> bool:
        self._catch_up()
        # An entry can be checked where it points, but only a new walk can show that a name is absent.
        found = self._known_external(name) or (or_written and self._known_written(name))
        if found or self._trusted:
            return found
        self._rebuild()
        return self._holds(name, or_written)

    def is_external(self, name: str) -> bool:
        return self._holds(name, or_written=False)

    def defines(self, name: str) -> bool:
        return self._holds(name, or_written=True)

    def check(self) -> None:
        """Asserts that the index agrees with a new one."""
        self._catch_up()
        if self._trusted:
            fresh = BlobIndex(self._net)
            assert (self._writers, self._external) == (fresh._writers, fresh._external), "the blob index is stale"
