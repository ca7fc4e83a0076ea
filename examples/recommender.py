"""Trains a recommender that is built from layers and fed by a pipeline, and exports it.

    python examples/recommender.py FOLDER

It saves a checkpoint after each epoch. Kill it, start it again, and it resumes from the last one.
The data are made up: each user has a favourite genre, and clicks on the items of that genre.
"""

import argparse
from pathlib import Path

import numpy as np

import demitasse
from caffe2.python import core, layer_model_instantiator, optimizer, regularizer, schema, workspace
from caffe2.python.checkpoint import CheckpointManager, Job, JobRunner, epoch_limiter
from caffe2.python.dataset import Dataset
from caffe2.python.layer_model_helper import LayerModelHelper
from caffe2.python.net_builder import ops
from caffe2.python.pipeline import pipe
from caffe2.python.predictor import mobile_exporter
from caffe2.python.session import LocalSession
from caffe2.python.task import Task

ITEMS = 200
GENRES = 4
ITEM_IDS = schema.List(schema.Scalar(np.int64, metadata=schema.Metadata(categorical_limit=ITEMS)))
FEATURES = schema.Struct(("history", ITEM_IDS), ("candidate", ITEM_IDS))
LABELS = schema.Struct(("label", np.float32))


def make_clicks(count: int, seed: int) -> list[np.ndarray]:
    """The columns of FEATURES and LABELS. An item's genre is its id modulo GENRES."""
    random = np.random.default_rng(seed)
    favourites = random.integers(GENRES, size=count)
    lengths = random.integers(1, 6, count, dtype=np.int32)
    history = random.integers(ITEMS // GENRES, size=lengths.sum()) * GENRES + favourites.repeat(lengths)
    candidates = random.integers(ITEMS, size=count)
    return [lengths, history, np.ones(count, np.int32), candidates, np.float32(candidates % GENRES == favourites)]


def build_model() -> LayerModelHelper:
    model = LayerModelHelper("recommender", FEATURES, LABELS)
    model.default_optimizer = optimizer.AdagradOptimizer(alpha=0.1)
    features = model.input_feature_schema
    taste = model.SparseLookup(features.history, [16], "Mean", regularizer=regularizer.MaxNorm(4.0))
    item = model.SparseLookup(features.candidate, [16], "Sum")
    hidden = model.Relu(model.FC(model.Concat(schema.Tuple(taste, item)), 32), 1)
    logit = model.FC(hidden, 1)
    model.output_schema = schema.Struct(("click", model.Sigmoid(logit, ["click"]).click))
    model.loss = model.BatchLRLoss(schema.Struct(("logit", logit)) + model.trainer_extra_schema)
    return model


def build_job(model: LayerModelHelper, epochs: int) -> Job:
    with core.NameScope("clicks"):
        clicks = schema.NewRecord(core.Net("clicks"), FEATURES + LABELS)
    schema.FeedRecord(clicks, make_clicks(20_000, seed=0))
    init_net, train_net = layer_model_instantiator.generate_training_nets(model)
    init_net.set_rand_seed(1)
    with Job() as job:
        Task(init_net, group=job.init_group)
        batches = pipe(Dataset(clicks).reader(batch_size=100), capacity=8)
        pipe(batches, processor=lambda batch: train_on(batch, train_net))
        epoch_limiter(job, epochs)
    return job


def train_on(batch: schema.Struct, train_net: core.Net) -> None:
    """A processor that gives no record, and so ends the pipeline."""
    ops.net(core.clone_and_bind_net(train_net, "step", "step/", inputs=batch)[0])


def last_epoch(folder: Path) -> int | None:
    """A checkpoint appears under its name only once it is complete."""
    suffixes = [file.suffix[1:] for file in folder.glob("trainer.*")]
    return max((int(suffix) for suffix in suffixes if suffix.isdigit()), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoints and the exported model go")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)

    model = build_model()
    checkpoints = CheckpointManager(options.folder, "trainer", "minidb")
    session = LocalSession()
    done = last_epoch(options.folder)
    print("starting anew" if done is None else f"resuming after epoch {done}", flush=True)
    if done is None or done < options.epochs:
        JobRunner(build_job(model, options.epochs), checkpoints, resume_from_epoch=done).train(session)
    else:
        session.run(checkpoints.load_blobs_from_checkpoint(model.params, done))

    nets = mobile_exporter.Export(workspace, layer_model_instantiator.generate_predict_net(model), model.params)
    files = [options.folder / "init_net.pb", options.folder / "predict_net.pb"]
    for file, net in zip(files, nets, strict=True):
        file.write_bytes(net.SerializeToString())

    *columns, labels = make_clicks(2_000, seed=1)
    results = demitasse.load(*files).run(dict(zip(FEATURES.field_names(), columns, strict=True)))
    guesses = results["Sigmoid/click"].numpy()[:, 0] > 0.5
    print(f"the exported model is right on {np.mean(guesses == labels):.1%} of new examples")


if __name__ == "__main__":
    main()
