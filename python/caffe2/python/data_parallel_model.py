"""Synchronous training on several devices and processes, each with a copy of the model and a part of the batch.

A device's blobs lie in a scope such as "gpu_0/". A process is a shard.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from caffe2.proto import caffe2_pb2
from caffe2.python import core, memonger, model_helper, scope, workspace
from caffe2.python._core import cloning
from caffe2.python._parallel import batch_norm, blocks, gradients
from caffe2.python._parallel.replicas import Replicas
from caffe2.python.model_helper import ModelHelper
from demitasse import _ranks

_Builder = Callable[[Any], Any]


@dataclass
class _State:
    """What the other functions need to know about a model that was parallelized."""

    replicas: Replicas
    losses: list[Any] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)
    world: Any = None
    barrier_seconds: float = 0
    block_nets: blocks.BlockNets | None = None
    warmup_iterations: int | None = None


_states: WeakKeyDictionary[ModelHelper, _State] = WeakKeyDictionary()


def _state(model: ModelHelper) -> _State:
    if model not in _states:
        raise RuntimeError(f'the model "{model.name}" was not made by Parallelize')
    return _states[model]


def _replicas(on_cpu: bool, devices: Iterable[int] | None, rendezvous: Mapping[str, Any] | None) -> Replicas:
    is_launched = rendezvous is None and _ranks.get_world_size() > 1
    if is_launched:
        rendezvous = {"shard_id": _ranks.get_rank(), "num_shards": _ranks.get_world_size()}
    if rendezvous is not None and (missing := {"shard_id", "num_shards"} - set(rendezvous)):
        raise ValueError(f"the rendezvous lacks {sorted(missing)}")
    if devices is None and is_launched:
        devices = [0 if on_cpu else _ranks.get_local_rank()]
    elif devices is None:
        devices = range((os.cpu_count() or 1) if on_cpu else workspace.NumGpuDevices())
    devices = list(devices)
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"the devices are {devices}, but at least one is wanted, and each only once")
    device_type, prefix = (caffe2_pb2.CPU, "cpu") if on_cpu else (workspace.GpuDeviceType, "gpu")
    return Replicas(device_type, prefix, devices, rendezvous)


def _register(model: ModelHelper, replicas: Replicas, net_type: str, barrier_seconds: float) -> _State:
    outer = scope.CurrentDeviceScope()
    assert outer is None or outer.device_type == caffe2_pb2.CPU, "call Parallelize outside the scope of any GPU"
    _states[model] = _State(replicas, barrier_seconds=barrier_seconds)
    # Programs read these, although their names are private.
    vars(model).update(
        _devices=list(replicas.devices),
        _device_type=replicas.device_type,
        _device_prefix=replicas.prefix,
        _rendezvous=replicas.rendezvous,
    )
    model.Proto().type = net_type
    return _states[model]


def _add_forward_passes(
    model: ModelHelper, add_input: _Builder, add_forward_pass: Callable[[Any, float], Any], trains: bool
) -> None:
    state = _state(model)
    replicas = state.replicas
    for device in replicas.devices:
        with replicas.scope(device):
            add_input(model)
            losses = add_forward_pass(model, 1 / (len(replicas.devices) * replicas.shards))
            if trains:
                is_list = isinstance(losses, list) and all(isinstance(loss, core.BlobReference) for loss in losses)
                assert is_list, f"forward_pass_builder_fun returns {losses!r}, but a list of blobs is wanted"
                state.losses += losses
    model.Validate()


def Parallelize(
    model_helper_obj: ModelHelper,
    input_builder_fun: _Builder,
    forward_pass_builder_fun: Callable[[Any, float], Any],
    param_update_builder_fun: _Builder | None = None,
    optimizer_builder_fun: _Builder | None = None,
    post_sync_builder_fun: _Builder | None = None,
    pre_grad_net_transformer_fun: _Builder | None = None,
    net_transformer_fun: Callable[[Any, int, str, int], Any] | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Iterable[Any] | None = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Builds the model once for each device, and sums the gradients over all devices of all shards.

    In each device's scopes, `input_builder_fun(model)` adds the input, and
    `forward_pass_builder_fun(model, loss_scale)` returns a list of losses that it has scaled. The update comes from
    `param_update_builder_fun`, for each device, or from `optimizer_builder_fun`, once; with neither, there is only the
    forward pass. `post_sync_builder_fun` follows the first device's initial values reaching the others.

    `rendezvous` has `shard_id`, `num_shards` and a store as `kv_handler`; under `torchrun` it can be left out.
    With `shared_model`, CPUs read one set of parameters. With `combine_spatial_bn`, a shard's devices share their
    batch statistics. `use_nccl`, `max_concurrent_distributed_ops` and `num_threads_per_device` have no effect.
    """
    assert not (param_update_builder_fun and optimizer_builder_fun), "give one builder of the update, not both"
    assert not (optimize_gradient_memory and dynamic_memory_management), "choose one way to save memory, not both"
    assert cpu_device or not shared_model, "only CPUs can share a model"
    if ideep:
        raise NotImplementedError("there is no IDEEP device\nhelp: use Parallelize_CPU")
    model, replicas = model_helper_obj, _replicas(cpu_device, devices, rendezvous)
    state = _register(model, replicas, net_type, barrier_net_timeout_sec)
    trains = bool(param_update_builder_fun or optimizer_builder_fun)
    _add_forward_passes(model, input_builder_fun, forward_pass_builder_fun, trains)
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    if trains:
        _add_gradients(model, state)
    if net_transformer_fun:
        net_transformer_fun(model, len(replicas.devices), replicas.prefix, replicas.device_type)
    if not trains:
        if shared_model:
            _read_from_leader(model.net, replicas, model.GetParams(""))
        return

    if combine_spatial_bn and len(replicas.devices) > 1:
        batch_norm.combine(model.net, replicas)
    if replicas.shards > 1:
        state.world = replicas.connect(model.param_init_net, "data_parallel_world")
    state.buffers = gradients.add_sums(model, replicas, state.world, to_all_devices=not shared_model)
    if broadcast_computed_params:
        for stem in replicas.common_stems(model.GetComputedParams("")):
            replicas.spread(model.net, replicas.copies(stem))
    if shared_model:
        _share_parameters(model, replicas)

    if param_update_builder_fun:
        _for_each_device(model, replicas, param_update_builder_fun)
    elif optimizer_builder_fun:
        vars(model)["_optimizer"] = optimizer_builder_fun(model)
    _synchronize(model, model.param_init_net, _initialized(model))
    if post_sync_builder_fun:
        _for_each_device(model, replicas, post_sync_builder_fun)

    if optimize_gradient_memory:
        OptimizeGradientMemory(model, {}, set(), False)
    if dynamic_memory_management:
        asked = [copy for blob in blobs_to_keep or [] for copy in [blob, *replicas.copies(replicas.stem(blob))]]
        kept = [*asked, *_lasting(model)]
        model.Proto().CopyFrom(memonger.release_blobs_when_used(model.Proto(), kept))


def Parallelize_CPU(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = True
    Parallelize(*args, **kwargs)


def Parallelize_GPU(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = False
    Parallelize(*args, **kwargs)


def Parallelize_BMUF(
    model_helper_obj: ModelHelper,
    input_builder_fun: _Builder,
    forward_pass_builder_fun: Callable[[Any, float], Any],
    param_update_builder_fun: _Builder,
    block_learning_rate: float = 1.0,
    block_momentum: float | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    master_device: int | None = None,
    use_nccl: bool = False,
    nesterov: bool = False,
    optimize_gradient_memory: bool = False,
    reset_momentum_sgd: bool = False,
    warmup_iterations: int | None = None,
    max_concurrent_distributed_ops: int = 4,
    add_blobs_to_sync: Iterable[Any] | None = None,
    num_threads_per_device: int = 4,
    cpu_device: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Block-wise model update filtering: each device trains alone, and `RunNet` ends by merging their parameters.

    The merged step has the momentum `block_momentum`, by default `1 - 1 / copies`. Other arguments are `Parallelize`'s.
    """
    model, replicas = model_helper_obj, _replicas(cpu_device, devices, rendezvous)
    if master_device is not None:
        assert master_device in replicas.devices, f"master_device is {master_device}, not one of {replicas.devices}"
        replicas = replace(replicas, devices=sorted(replicas.devices, key=lambda device: device != master_device))
    state = _register(model, replicas, net_type, barrier_net_timeout_sec)
    _add_forward_passes(model, input_builder_fun, forward_pass_builder_fun, trains=True)
    _add_gradients(model, state)
    _for_each_device(model, replicas, param_update_builder_fun)
    if replicas.shards > 1:
        state.world = replicas.connect(model.param_init_net, "data_parallel_world")
    _synchronize(model, model.param_init_net, _initialized(model))

    stems = replicas.common_stems(model.GetParams(""))
    nets = blocks.build(replicas, state.world, stems, block_learning_rate, block_momentum, nesterov)
    if reset_momentum_sgd:
        blocks.reset_momenta(nets.merge, model.net)
    AddBlobSync(model, add_blobs_to_sync or [], nets.merge)
    state.block_nets, state.warmup_iterations = nets, warmup_iterations
    vars(model).update(_global_model_init_net=nets.start, _global_model_param_updates_net=nets.merge)
    if optimize_gradient_memory:
        OptimizeGradientMemory(model, {}, set(), False)


def Parallelize_CPU_BMUF(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = True
    Parallelize_BMUF(*args, **kwargs)


def Parallelize_GPU_BMUF(*args: Any, **kwargs: Any) -> None:
    kwargs["cpu_device"] = False
    Parallelize_BMUF(*args, **kwargs)


def _for_each_device(model: ModelHelper, replicas: Replicas, build: _Builder) -> None:
    for device in replicas.devices:
        with replicas.scope(device):
            build(model)


def _add_gradients(model: ModelHelper, state: _State) -> None:
    replicas, seeds = state.replicas, {}
    for loss in state.losses:
        device = replicas.device_of(loss)
        option = replicas.leader if device is None else replicas.option(device)
        seeds[loss] = model.net.ConstantFill(loss, core.BlobReference(f"{loss}_grad"), value=1.0, device_option=option)
    model.AddGradientOperators(seeds)


def _read_from_leader(net: core.Net, replicas: Replicas, params: Iterable[Any]) -> None:
    copies = [replicas.copies(stem) for stem in replicas.common_stems(params)]
    renames = {str(follower): str(leader) for leader, *followers in copies for follower in followers}
    net.Proto().CopyFrom(cloning.clone(net.Proto(), net.Name(), renames, None, {}, False))


def _share_parameters(model: ModelHelper, replicas: Replicas) -> None:
    """Leaves only the first device's parameters."""
    followers = {str(copy) for stem in replicas.common_stems(model.params) for copy in replicas.copies(stem)[1:]}
    fills = model.InitProto().op
    for position in reversed(range(len(fills))):
        if fills[position].output and followers.issuperset(fills[position].output):
            del fills[position]
    for net in model.param_init_net, model.net:
        _read_from_leader(net, replicas, model.params)
    for params in model.params, model.weights, model.biases:
        params[:] = [param for param in params if str(param) not in followers]
    model.param_to_grad = {param: grad for param, grad in model.param_to_grad.items() if str(param) not in followers}


def _initialized(model: ModelHelper) -> list[str]:
    """The devices' tensors that the init net writes. Readers, queues and their like are each device's own."""
    replicas = _state(model).replicas
    fills = (operator for operator in model.InitProto().op if "Create" not in operator.type)
    return list(dict.fromkeys(name for fill in fills for name in fill.output if replicas.device_of(name) is not None))


def _counters(model: ModelHelper) -> list[str]:
    return [operator.output[0] for operator in model.Proto().op if operator.type in ("Iter", "AtomicIter")]


def _lasting(model: ModelHelper) -> list[Any]:
    """The blobs that must keep their memory between runs."""
    state = _state(model)
    grads = [grad if isinstance(grad, core.GradientSlice) else [grad] for grad in model.param_to_grad.values()]
    coalesced = [name for operator in model.Proto().op if operator.type == "UnsafeCoalesce" for name in operator.input]
    of_params = [part for parts in grads for part in parts]
    initialized = [name for operator in model.InitProto().op for name in operator.output]
    return [*state.losses, *state.buffers, *coalesced, *of_params, *initialized, *model.GetAllParams("")]


def _synchronize(model: ModelHelper, net: core.Net, blobs: Sequence[str]) -> None:
    """Gives every shard the first one's blobs, and every device that has a copy among them the first device's."""
    state = _state(model)
    replicas = state.replicas
    if state.world is not None:
        for blob in map(core.BlobReference, blobs):
            if replicas.device_of(blob) in (None, replicas.devices[0]):
                net.Broadcast([state.world, blob], blob)
    # A counter stays on the host, even within a GPU's scope.
    placed = core.InferBlobDevices(model.param_init_net)
    for stem in replicas.common_stems(blobs):
        leader, *followers = replicas.copies(stem)
        for device, follower in zip(replicas.devices[1:], followers, strict=True):
            net.Copy(leader, follower, device_option=placed.get(str(follower), replicas.option(device)))


# Running


def CreateNet(model: ModelHelper, overwrite: bool = False) -> None:
    workspace.CreateNet(model.net, overwrite=overwrite)
    if model in _states and (nets := _state(model).block_nets):
        workspace.CreateNet(nets.merge, overwrite=overwrite)


def RunInitNet(model: ModelHelper) -> None:
    """Connects the shards, initializes the parameters alike everywhere, and creates the net."""
    workspace.RunNetOnce(model.param_init_net)
    if model in _states and (nets := _state(model).block_nets):
        workspace.RunNetOnce(nets.start)
    CreateNet(model)


def RunWarmup(model: ModelHelper) -> None:
    """Trains a BMUF model for its `warmup_iterations`, and then gives every copy the first one's parameters."""
    state = _state(model)
    if state.block_nets is None or state.warmup_iterations is None:
        raise RuntimeError(f'the model "{model.name}" was not made by Parallelize_BMUF with warmup_iterations')
    workspace.RunNet(model.net, state.warmup_iterations)
    FinalizeAfterCheckpoint(model, model.GetParams(""))
    workspace.RunNetOnce(state.block_nets.start)


def RunNet(model: ModelHelper, num_iterations: int) -> None:
    """Runs the net, after waiting up to `barrier_net_timeout_sec` for the other shards."""
    state = _state(model)
    if state.world is not None:
        Synchronize(model, state.barrier_seconds)
    workspace.RunNet(model.net, num_iterations)
    if state.block_nets:
        workspace.RunNet(state.block_nets.merge)


def Synchronize(model: ModelHelper, timeout_sec: float = 300) -> None:
    """Waits until every shard has come here."""
    state = _state(model)
    if state.replicas.shards == 1:
        return
    name = f"data_parallel_barrier_{timeout_sec:g}"
    if not workspace.HasBlob(name):
        connecting = core.Net(name)
        state.replicas.connect(connecting, name, timeout_sec)
        workspace.RunNetOnce(connecting)
    workspace.RunOperatorOnce(caffe2_pb2.OperatorDef(type="Barrier", input=[name]))


def AddBlobSync(model: ModelHelper, blobs: Iterable[Any], net: core.Net | None = None) -> None:
    """Makes a net, by default the model's, end by giving all devices of all shards the first one's blobs."""
    replicas = _state(model).replicas
    _synchronize(
        model, net or model.net, [str(copy) for blob in blobs for copy in replicas.copies(replicas.stem(blob))]
    )


def AddDistributedBlobSync(model: ModelHelper, blobs: Iterable[Any]) -> None:
    """Makes the net end by summing these blobs, which lie outside the devices' scopes, over the shards."""
    if (world := _state(model).world) is not None:
        for blob in blobs:
            model.net.Allreduce([world, blob], blob)


# Checkpoints


def GetCheckpointParams(model: ModelHelper) -> set[core.BlobReference]:
    """What to save in order to resume: the first device's parameters and optimizer state, and the iteration."""
    replicas = _state(model).replicas
    names = [*_initialized(model), *map(str, model.GetAllParams("")), *_counters(model)]
    return {core.BlobReference(name) for name in names if replicas.device_of(name) in (None, replicas.devices[0])}


def FinalizeAfterCheckpoint(model: ModelHelper, blobs: Iterable[Any] | None = None, cpu_mode: bool = False) -> None:
    """Gives all devices of all shards what the first has loaded. `cpu_mode` has no effect."""
    state = _state(model)
    replicas = state.replicas
    everything = sorted({*_initialized(model), *map(str, model.GetAllParams("")), *_counters(model)}, key=replicas.stem)
    if blobs is not None:
        stems = {replicas.stem(blob) for blob in blobs}
        known = {replicas.stem(name) for name in everything}
        everything = [name for name in everything if replicas.stem(name) in stems]
        everything += [str(copy) for stem in sorted(stems - known) for copy in replicas.copies(stem)]
    net = core.Net("checkpoint_sync")
    _synchronize(model, net, everything)
    workspace.RunNetOnce(net)


def GetLearningRateBlobNames(model: ModelHelper) -> list[str]:
    return [operator.output[0] for operator in model.Proto().op if operator.type == "LearningRate"]


# Other nets


def ConvertNetForDevice(net: core.Net, device: caffe2_pb2.DeviceOption | None = None) -> core.Net:
    """A copy of a net with its blobs and operators on a device, by default the current one."""
    device = device or scope.CurrentDeviceScope() or core.DeviceOption(caffe2_pb2.CPU)
    prefix = f"{'gpu' if core.IsGPUDeviceType(device.device_type) else 'cpu'}_{device.device_id}/"
    names = {*net.UsedBlobNames(), *net.Proto().external_output, *(name for op in net.Proto().op for name in op.output)}
    copy = net.Clone(net.Name(), {name: prefix + name for name in names})
    for operator in copy.Proto().op:
        operator.device_option.CopyFrom(device)
    return copy


def ExtractPredictorNet(
    model: ModelHelper, inputs: Sequence[Any], outputs: Sequence[Any], device: caffe2_pb2.DeviceOption | None
) -> tuple[core.Net, list[str]]:
    """The first device's forward pass, with its inputs and outputs named without the device's scope."""
    replicas = _state(model).replicas
    scoped = [[str(replicas.copies(str(blob))[0]) for blob in blobs] for blobs in (inputs, outputs)]
    renames = {name: replicas.stem(name) for names in scoped for name in names}
    return model_helper.ExtractPredictorNet(model.Proto(), scoped[0], scoped[1], device, renames)


def OptimizeGradientMemory(
    model: ModelHelper,
    input_shapes: Mapping[str, Sequence[int]] | None,
    excluded_blobs: Iterable[Any],
    recycle_activations: bool,
) -> None:
    """Lets each device's gradients of activations share blobs, and with `recycle_activations` its activations too."""
    replicas = _state(model).replicas
    excluded = [copy for blob in excluded_blobs for copy in replicas.copies(str(blob))]
    given = {str(copy): list(shape) for stem, shape in (input_shapes or {}).items() for copy in replicas.copies(stem)}
    shapes = workspace.InferShapesAndTypes([model.param_init_net, model.net], given)[0] if given else None
    kept = [*excluded, *_lasting(model)]
    for namescope in map(replicas.namescope, replicas.devices):
        model.Proto().CopyFrom(
            memonger.share_grad_blobs(model.net, [], [], namescope, kept, recycle_activations, shapes)
        )
