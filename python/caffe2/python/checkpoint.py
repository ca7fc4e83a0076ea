"""Jobs that run in epochs, save their state after each, and can resume from any.

The state is every blob that the workspace holds once the job's `init_group` has run.
"""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from caffe2.python import context, core
from caffe2.python._core.blob import blob_name
from caffe2.python.task import Node, Task, TaskGroup, TaskOutput, WorkspaceType

logger = logging.getLogger(__name__)


class Job(context.Managed):
    """Four groups of tasks. `init_group` runs once, unless the job resumes, and `epoch_group` until a stop condition
    holds. `download_group` and `exit_group` follow. Tasks made inside `with job:` join the epoch's group."""

    _GROUPS = ("init_group", "epoch_group", "download_group", "exit_group")

    def __init__(
        self,
        init_group: TaskGroup | None = None,
        epoch_group: TaskGroup | None = None,
        download_group: TaskGroup | None = None,
        exit_group: TaskGroup | None = None,
        stop_conditions: list[TaskOutput] | None = None,
        nodes_to_checkpoint: Sequence[str] | None = None,
    ) -> None:
        self.init_group = init_group or TaskGroup(WorkspaceType.GLOBAL)
        self.epoch_group = epoch_group or TaskGroup()
        self.download_group = download_group or TaskGroup()
        self.exit_group = exit_group or TaskGroup()
        self.stop_conditions = stop_conditions or []
        self._nodes = nodes_to_checkpoint

    def __enter__(self) -> Self:
        self.epoch_group.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.epoch_group.__exit__(*exception)

    def nodes_to_checkpoint(self) -> Sequence[str]:
        return self._nodes or self.init_group.used_nodes()

    def compile(self, session_class: Any) -> None:
        """Compiles the groups now, so that no task can be added later."""
        for name in self._GROUPS:
            session_class.compile(getattr(self, name))

    def add_stop_condition(self, output: core.BlobReference | TaskOutput) -> None:
        """The job ends after an epoch that leaves this blob true."""
        if not isinstance(output, core.BlobReference | TaskOutput):
            raise TypeError(f"a stop condition is a BlobReference or a TaskOutput, not {type(output).__name__}")
        if isinstance(output, core.BlobReference):
            output = Task(group=self.epoch_group).add_output(output)
        self.stop_conditions.append(output)


def epoch_limiter(job: Job, num_epochs: int) -> None:
    """Ends a job after so many epochs, counting those before it was resumed."""
    init_net = core.Net("epoch_counter_init")
    counter = init_net.CreateCounter([], init_count=num_epochs - 1)
    Task(init_net, group=job.init_group)
    net = core.Net("epoch_countdown")
    is_last = net.CountDown(counter)
    job.add_stop_condition(Task(net, group=job.epoch_group).add_output(is_last))


def get_ckpt_filename(node_name: str, epoch: int) -> str:
    return f"{node_name}.{epoch}"


def db_name(epoch: int, node_name: str, db_prefix: str, path_prefix: str | None = None) -> str:
    """A file in the folder `db_prefix`, or one whose path starts with `path_prefix`."""
    file = get_ckpt_filename(node_name, epoch)
    return path_prefix + file if path_prefix else os.path.join(db_prefix, file)


class _Manager:
    """Where checkpoints lie. A `metadata_handler` keeps a record of them elsewhere, and may choose where to resume."""

    def __init__(self, db_prefix: str, db_type: str, metadata_handler: Any) -> None:
        self._db_prefix = os.fspath(db_prefix)
        self._db_type = db_type
        self._metadata_handler = metadata_handler
        self._path_prefix: str | None = None
        self._path_type: str | None = None

    def set_params(self, nodes: Iterable[Any], path_prefix: str | None = None, path_type: str | None = None) -> None:
        """`path_prefix` and `path_type` say where to resume from, if not from this manager's own files."""
        self._path_prefix = path_prefix or self._path_prefix
        self._path_type = path_type or self._path_type
        if self._metadata_handler:
            self._metadata_handler.set_params(
                db_prefix=self._db_prefix,
                db_type=self._db_type,
                node_names=list(map(str, nodes)),
                path_prefix=self._path_prefix,
                path_type=self._path_type,
            )

    def write_checkpoint_metadata(self, epoch: int) -> None:
        if self._metadata_handler:
            self._metadata_handler.write(epoch=epoch)

    def get_resume_from_epoch_id(self, user_epoch: int | None = None) -> Any:
        return self._metadata_handler.last_epoch(user_epoch=user_epoch) if self._metadata_handler else user_epoch

    def cp_accessible(self, epoch: int | None = None) -> bool:
        return not self._metadata_handler or bool(self._metadata_handler.cp_accessible(epoch))

    def collect_checkpoint_stats(self, stats: dict[str, Any]) -> None:
        raise NotImplementedError

    def report_checkpoint_stats(self, action_name: str) -> None:
        stats: dict[str, Any] = {}
        self.collect_checkpoint_stats(stats)
        logger.debug("%s took, in nanoseconds: %s", action_name, stats)


class CheckpointManager(_Manager):
    """Makes the tasks that save and load one node's blobs. Run the task of `init` first."""

    BLOB_NAMES = "blob_names"

    def __init__(self, db_prefix: str, node_name: str, db_type: str, metadata_handler: Any = None) -> None:
        super().__init__(db_prefix, db_type, metadata_handler)
        self._node_name = node_name
        self._names: TaskOutput | None = None
        self._durations: dict[str, TaskOutput] = {}

    def _database(self, epoch: int, path_prefix: str | None = None, path_type: str | None = None) -> dict[str, Any]:
        path = db_name(epoch, self._node_name, self._db_prefix, path_prefix)
        return {"db": path, "db_type": path_type or self._db_type, "absolute_path": True}

    def _timed(self, kind: str, inputs: Iterable[Any], outputs: Iterable[Any], **arguments: Any) -> Task:
        net = core.Net(f"checkpoint_{kind.lower()}")
        timer = net.TimerBegin([], core.BlobReference(f"{self._node_name}/checkpoint_timer"), counter_name=kind)
        getattr(net, kind)(list(map(core.BlobReference, inputs)), list(map(core.BlobReference, outputs)), **arguments)
        task = Task(net)
        duration = net.TimerGetAndEnd(timer, timer + "_nanoseconds")
        self._durations = {arguments["db"]: task.add_output(duration)}
        return task

    def collect_checkpoint_stats(self, stats: dict[str, Any]) -> None:
        """Adds the nanoseconds that the last save or load took, under its file's name."""
        stats.update({path: duration.fetch() for path, duration in self._durations.items()})

    def init(
        self,
        nodes: Sequence[Any] | None = None,
        retrieve_from_epoch: int | None = None,
        path_prefix: str | None = None,
        path_type: str | None = None,
    ) -> Task:
        """A task that lists the blobs to keep: those of the workspace, or those of an earlier checkpoint."""
        assert len(nodes or []) <= 1, f"the job has the nodes {nodes}, so it needs a MultiNodeCheckpointManager"
        net = core.Net("checkpoint_names")
        names = core.BlobReference(self.BLOB_NAMES)
        if retrieve_from_epoch is None:
            net.GetAllBlobNames([], names, include_shared=False)
        else:
            net.Load([], names, **self._database(retrieve_from_epoch, path_prefix, path_type))
        task = Task(net)
        self._names = task.add_output(names)
        return task

    def blob_list(self) -> list[str]:
        assert self._names is not None, "the blobs to keep are not known; run the task of init() first"
        return [name for name in map(blob_name, self._names.fetch()) if not name.endswith("/checkpoint_timer")]

    def save(self, epoch: int) -> Task:
        return self._timed("Save", self.blob_list(), [], **self._database(epoch))

    def load(self, epoch: int, path_prefix: str | None = None, path_type: str | None = None) -> Task:
        return self._timed("Load", [], self.blob_list(), **self._database(epoch, path_prefix, path_type))

    def load_blobs_from_checkpoint(self, blob_names: Iterable[Any], epoch: int) -> Task:
        """A task that loads those of the blobs that this node saved."""
        return self._timed("Load", [], blob_names, allow_incomplete=True, **self._database(epoch))

    def check_db_exists(self, epoch: int) -> Task:
        """A task whose output says whether that epoch was saved."""
        net = core.Net("checkpoint_exists")
        exists = net.DBExists([], db_name=self._database(epoch)["db"], db_type=self._db_type, absolute_path=True)
        return Task(net, [exists])


class MultiNodeCheckpointManager(_Manager):
    """A `CheckpointManager` for each node. Its methods give groups, with a task on each node."""

    def __init__(self, db_prefix: str, db_type: str, metadata_handler: Any = None) -> None:
        super().__init__(db_prefix, db_type, metadata_handler)
        self._node_managers: list[tuple[Any, CheckpointManager]] = []

    def _meet(self, nodes: Iterable[Any]) -> None:
        nodes = list(nodes)
        known = [node for node, _ in self._node_managers]
        assert known in ([], nodes), f"this manager serves the nodes {known}, and cannot serve {nodes}"
        if not known:
            self._node_managers = [
                (node, CheckpointManager(self._db_prefix, str(node), self._db_type)) for node in nodes
            ]

    def _on_each_node(self, make_task: Callable[[CheckpointManager], Task]) -> TaskGroup:
        assert self._node_managers, "the nodes are not known; call init() first"
        with TaskGroup(WorkspaceType.GLOBAL) as group:
            for node, manager in self._node_managers:
                with Node(node):
                    make_task(manager)
        return group

    def collect_checkpoint_stats(self, stats: dict[str, Any]) -> None:
        for _, manager in self._node_managers:
            manager.collect_checkpoint_stats(stats)

    def init(
        self,
        nodes: Sequence[Any],
        retrieve_from_epoch: int | None = None,
        path_prefix: str | None = None,
        path_type: str | None = None,
    ) -> TaskGroup:
        self._meet(nodes)
        return self._on_each_node(lambda manager: manager.init(None, retrieve_from_epoch, path_prefix, path_type))

    def save(self, epoch: int) -> TaskGroup:
        return self._on_each_node(lambda manager: manager.save(epoch))

    def load(self, epoch: int, path_prefix: str | None = None, path_type: str | None = None) -> TaskGroup:
        return self._on_each_node(lambda manager: manager.load(epoch, path_prefix, path_type))

    def load_blobs_locally(self, nodes: Sequence[Any], blob_names: Sequence[Any], epoch: int, session: Any) -> bool:
        """Loads blobs from all nodes' files into the session's own workspace. Returns whether all files exist."""
        self._meet(nodes)
        for _, manager in self._node_managers:
            check = manager.check_db_exists(epoch)
            session.run(check)
            if not check.outputs()[0].fetch():
                return False
            session.run(manager.load_blobs_from_checkpoint(blob_names, epoch))
        return True

    def get_ckpt_db_name(self, node_name: str, epoch: int) -> str | None:
        is_known = any(str(node) == node_name for node, _ in self._node_managers)
        return db_name(epoch, node_name, self._db_prefix) if is_known else None


class UploadTaskGroupBuilder:
    """Makes the tasks that send the last checkpoint elsewhere, once a job's epochs are over."""

    def build(self, epoch: int, checkpoint_manager: Any) -> TaskGroup:
        raise NotImplementedError(f"{type(self).__name__} does not define build")


class JobRunner:
    """Runs a job from its start, or from the checkpoint of `resume_from_epoch`. Epoch 0 is the state after init."""

    def __init__(
        self,
        job: Job,
        checkpoint_manager: Any = None,
        resume_from_epoch: int | None = None,
        upload_task_group_builder: UploadTaskGroupBuilder | None = None,
    ) -> None:
        if resume_from_epoch is not None and checkpoint_manager is None:
            raise ValueError(f"resuming from epoch {resume_from_epoch} needs a checkpoint_manager")
        self.job = job
        self.checkpoint_manager = checkpoint_manager
        self.resume_from_epoch = resume_from_epoch
        self.upload_task_group_builder = upload_task_group_builder

    def _manager(self) -> Any:
        if self.checkpoint_manager is None:
            raise ValueError("this JobRunner has no checkpoint_manager")
        return self.checkpoint_manager

    def _start(self, session: Any) -> int:
        """Initializes or restores the state, and returns the number of epochs that it has behind it."""
        manager = self.checkpoint_manager
        if manager is None:
            session.run(self.job.init_group)
            return 0
        nodes = self.job.nodes_to_checkpoint()
        manager.set_params(nodes=nodes)
        self.resume_from_epoch = manager.get_resume_from_epoch_id(self.resume_from_epoch)
        if self.resume_from_epoch is None:
            session.run(self.job.init_group)
            session.run(manager.init(nodes))
            self.save_checkpoints(0, session)
            return 0
        source = (self.resume_from_epoch, manager._path_prefix, manager._path_type)
        session.run(manager.init(nodes, *source))
        session.run(manager.load(*source))
        manager.report_checkpoint_stats("checkpoint_load")
        return int(self.resume_from_epoch)

    def train(self, session: Any) -> int:
        """Runs the job to its end, and returns the number of its last epoch."""
        epoch = self._start(session)
        is_done = False
        while not is_done:
            epoch += 1
            session.run(self.job.epoch_group)
            is_done = any(condition.fetch() for condition in self.job.stop_conditions)
            if self.checkpoint_manager is not None:
                self.save_checkpoints(epoch, session)
        if self.upload_task_group_builder is not None:
            session.run(self.upload_task_group_builder.build(epoch, self.checkpoint_manager))
        session.run(self.job.download_group)
        session.run(self.job.exit_group)
        return epoch

    def save_checkpoints(self, epoch: int, session: Any) -> None:
        """A save that fails is logged as an error, and training goes on."""
        manager = self._manager()
        if not manager.cp_accessible(epoch=None):
            logger.error("epoch %d is not saved, since the checkpoints cannot be reached", epoch)
            return
        try:
            session.run(manager.save(epoch))
        except (RuntimeError, OSError) as error:
            logger.error("epoch %d is not saved: %s", epoch, error)
            return
        manager.write_checkpoint_metadata(epoch)
        manager.report_checkpoint_stats("checkpoint_save")

    def load_blobs_from_checkpoints(self, blob_names: Sequence[Any], epoch: int, session: Any) -> bool:
        """Loads some blobs of all nodes, for instance to evaluate them. Returns whether that epoch was saved."""
        return bool(self._manager().load_blobs_locally(self.job.nodes_to_checkpoint(), blob_names, epoch, session))
