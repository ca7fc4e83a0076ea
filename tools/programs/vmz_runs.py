"""VMZ: makes databases of video files, trains R(2+1)D on them, and extracts features from the checkpoint."""

from __future__ import annotations

import pickle
import runpy
import sys
from functools import partial
from pathlib import Path

CHECKOUT = "VMZ"

VIDEOS = 4
SIZES = {"model_depth": 10, "num_labels": 2, "batch_size": 2, "clip_length_rgb": 8, "scale_h": 120, "scale_w": 160}


def write_videos() -> None:
    """H.264 files of a square that moves right or down, and a list of them."""
    import av
    import numpy as np

    rows = ["org_video,label,start_frm,video_id"]
    for number in range(VIDEOS):
        path = Path(f"{number}.mp4").resolve()
        with av.open(str(path), "w") as container:
            stream = container.add_stream("h264", rate=25)
            stream.height, stream.width = 120, 160
            for time in range(30):
                picture = np.full((120, 160, 3), 40 * number, np.uint8)
                top, left = (3 * time, 60) if number % 2 else (40, 4 * time)
                picture[top : top + 30, left : left + 30] = 255
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
            container.mux(stream.encode())
        rows.append(f"{path},{number % 2},{5 * number},{100 + number}")
    Path("videos.csv").write_text("\n".join(rows))


def run_script(script: Path, **flags: object) -> None:
    from caffe2.python import workspace

    workspace.ResetWorkspace()
    sys.argv = [str(script), *(f"--{name}={value}" for name, value in flags.items())]
    runpy.run_path(str(script), run_name="__main__")


def adapt_to_python_3() -> None:
    """VMZ imports `cPickle`, and puts text into a field of bytes."""
    import pandas

    sys.modules["cPickle"] = pickle
    pandas.read_csv = partial(pandas.read_csv, converters={"org_video": str.encode})


def train_and_extract(checkout: Path) -> str:
    import numpy as np

    from caffe2.python import workspace

    root = checkout / "c2"
    sys.path.insert(0, str(root / "lib"))
    adapt_to_python_3()
    write_videos()
    create = partial(run_script, root / "data" / "create_video_db.py", list_file="videos.csv")
    create(output_file="train")
    create(output_file="clips", use_list=1, use_video_id=1, use_start_frame=1)

    training = {"train_data": "train", "epoch_size": VIDEOS, "num_epochs": 1, "file_store_path": "."}
    training["jitter_scales"] = "120,128"
    run_script(root / "tools" / "train_net.py", num_gpus=2, **training, **SIZES)
    loss = float(workspace.FetchBlob("gpu_0/loss"))
    assert np.isfinite(loss)

    model = {"load_model_path": "simple_c3d_1.mdl", "db_type": "minidb"}
    reading = {"test_data": "clips", "use_local_file": 1, "get_video_id": 1}
    writing = {"features": "softmax,final_avg,video_id", "output_path": "features.pickle"}
    run_script(root / "tools" / "extract_features.py", **model, **reading, **writing, **SIZES)
    features = pickle.loads(Path("features.pickle").read_bytes())
    assert sorted(features["video_id"]) == list(range(100, 100 + VIDEOS))
    np.testing.assert_allclose(features["softmax"].sum(axis=1), 1, rtol=1e-5)
    return f"loss {loss:.4f}, features {features['final_avg'].shape}"


CASES = {"train_and_extract": train_and_extract}
