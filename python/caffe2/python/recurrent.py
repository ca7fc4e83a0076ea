"""Turns the net for one step into a `RecurrentNetwork` over whole sequences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python._core.blob import references
from caffe2.python._core.subnets import differentiate, operator
from caffe2.python.utils import MakeArgument


def _columns(names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> dict[str, list[Any]]:
    return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _links(prefix: str, rows: Sequence[tuple[str, str, int]]) -> dict[str, list[Any]]:
    """Each row is a blob of the step net, the sequence that it is a window of, and its offset from the step."""
    return _columns([f"{prefix}link_{column}" for column in ("internal", "external", "offset")], rows)


def recurrent_net(
    net: core.Net,
    cell_net: core.Net,
    inputs: Sequence[tuple[Any, Any]],
    initial_cell_inputs: Sequence[tuple[Any, Any]],
    links: Mapping[Any, Any],
    timestep: Any = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Iterable[Any] | None = None,
    forward_only: bool = False,
) -> tuple[core.BlobReference, ...]:
    """Adds `cell_net` to `net`, once for each step, and returns for each state its value at all steps and at the last.

    `inputs` pairs the cell's input with its sequence `[steps, batch, size]`, `initial_cell_inputs` pairs each state
    that the cell reads with its first value, and `links` maps that state to the blob with its next value. The cell's
    other external inputs are parameters. Gradients flow back from the results that `outputs_with_grads` lists, and
    `recompute_blobs_on_backward` are computed again instead of being kept.
    """
    assert len(inputs) == 1, f"a recurrent net has one input sequence, not {len(inputs)}"
    cell, (sequence,) = cell_net.Proto(), references(inputs[0][1])
    step_input, step_number = str(inputs[0][0]), str(timestep or "timestep")
    prefix = net.NextName("recurrent") if scope is None else scope
    # For each state: the blobs with its old and its new value, and the name of its whole history.
    states = [(str(old), str(links[str(old)]), f"{prefix}/{old}_states") for old, _ in initial_cell_inputs]
    moving = [step_input, *(old for old, _, _ in states)]
    parameters = [name for name in dict.fromkeys(cell.external_input) if name not in [*moving, step_number]]

    forward_links, aliases = [(step_input, str(sequence), 0)], []
    for old, new, history in states:
        forward_links += [(old, history, 0), (new, history, 1)]
        aliases += [(history, f"{new}_all", 1), (history, f"{new}_last", -1)]
    arguments: dict[str, Any] = _links("", forward_links) | _columns(
        ["alias_src", "alias_dst", "alias_offset"], aliases
    )

    if not forward_only:
        seeds = {new: f"{new}_grad" for _, new, _ in states}
        assert len(seeds) == len(states), "two states are linked to one blob; give one of them a Copy"
        backward, gradients = differentiate(cell.op, seeds, moving + parameters)
        recomputed = set(map(str, recompute_blobs_on_backward or []))
        again = [each for each in cell.op if recomputed.intersection(each.output)]
        assert all(recomputed.issuperset(each.output) for each in again), (
            "recompute all outputs of an operator, or none"
        )
        histories = [(step_input, str(sequence)), *((old, history) for old, _, history in states)]
        backward_links = [(seeds[new], f"{history}_grad", 1) for _, new, history in states]
        backward_links += [(gradients[old], f"{history}_grad", 0) for old, history in histories if old in gradients]
        trained = {place: name for place, name in enumerate(parameters, len(moving)) if name in gradients}
        arguments |= _links("backward_", backward_links) | {
            "backward_step_net": caffe2_pb2.NetDef(name=f"{cell.name}_backward", op=again + backward),
            "param": list(trained),
            "param_grads": [gradients[name] for name in trained.values()],
            "outputs_with_grads": list(outputs_with_grads),
            "recompute_blobs_on_backward": sorted(recomputed),
        }

    results = net.RecurrentNetwork(
        [sequence, *(first for _, first in initial_cell_inputs), *map(core.BlobReference, parameters)],
        [*map(core.BlobReference, arguments["alias_dst"]), f"{prefix}/step_workspaces"],
        step_net=cell,
        timestep=step_number,
        recurrent_states=[history for _, _, history in states],
        initial_recurrent_state_ids=list(range(1, len(moving))),
        enable_rnn_executor=1,
        **arguments,
    )
    return tuple(core.output_to_list(results)[:-1])


def set_rnn_executor_config(
    rnn_op: caffe2_pb2.OperatorDef, num_threads: int | None = None, max_cuda_streams: int | None = None
) -> None:
    """Notes settings for other runtimes. Here the steps run in order, and each operator uses all threads."""
    assert rnn_op.type.startswith("RecurrentNetwork"), f"wanted a RecurrentNetwork, but got {rnn_op.type}"
    settings = {"num_threads": num_threads, "max_cuda_streams": max_cuda_streams}
    rnn_op.arg.extend(
        MakeArgument(f"rnn_executor.{key}", value) for key, value in settings.items() if value is not None
    )


def retrieve_step_blobs(net: core.Net, prefix: str = "rnn") -> list[bytes]:
    """Copies what each step kept for the backward pass into the workspace, and returns the new blobs' names."""
    names = []
    for number, recurrent in enumerate((each for each in net.Proto().op if each.type == "RecurrentNetwork"), 1):
        listing = f"{prefix}_{number}"
        workspace.RunOperatorOnce(
            operator("RecurrentNetworkBlobFetcher", recurrent.output[-1:], [listing], prefix=prefix)
        )
        names += workspace.FetchBlob(listing).tolist()
    return names
