"""Each published layout, built as its archive unpacks."""

import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from conftest import (
    are_equal,
    exits_with,
    load_data,
    load_run_weights,
    make_shape,
    save_array,
    write_npz_dataset,
)

import data
import pcpn
from losses import chamfer
from patches import fps
from pcpn_mae import UserError
from pcpn_mae.datasets import get_labels


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def write_file(path, content):
    """A dict is written as HDF5."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        with h5py.File(path, "w") as file:
            file.update(content)
    else:
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def format_rows(points, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in points)


def stack_points(samples):
    return np.stack([sample.points for sample in samples])


def test_modelnet_text_40_and_10(rng):
    for name, classes in dict(
        modelnet40="bed\nnight_stand", modelnet10="night_stand\nsofa"
    ).items():
        write_file(f"set/{name}_shape_names.txt", classes)
        write_file(f"set/{name}_train.txt", "night_stand_0001\r\n")
        write_file(f"set/{name}_test.txt", "night_stand_0002\n")
    rows = rng.normal(size=(400, 6))
    write_file("set/night_stand/night_stand_0001.txt", format_rows(rows, ","))
    with pytest.raises(UserError, match="night_stand_0002.txt is missing.*CLASS/ID.txt"):
        load_data("set")
    write_file("set/night_stand/night_stand_0002.txt", format_rows(rows, ","))
    dataset = load_data("set")
    assert dataset.train[0].label == 1
    assert load_data("set", variant="modelnet10").classes[1] == "sofa"
    normalised = pcpn.normalise_points(torch.tensor(rows[None, :, :3])).float()
    assert np.array_equal(dataset.test[0].points, normalised[0, fps(normalised, 150)[0]])


def test_modelnet_hdf5(rng):
    write_file("set/shape_names.txt", "a\nb\nc\n")
    for split, names in dict(train=["train0", "train1"], test=["test0"]).items():
        lines = [f"data/modelnet40_ply_hdf5_2048/ply_data_{name}.h5\n" for name in names]
        write_file(f"set/{split}_files.txt", "".join(lines))
        for name in names:
            content = {"data": rng.normal(size=(2, 256, 3)), "label": np.uint8([[2], [0]])}
            write_file(f"set/ply_data_{name}.h5", content)
    dataset = load_data("set")
    assert stack_points(dataset.train).shape == (4, 150, 3)
    assert get_labels(dataset.test).tolist() == [2, 0]


def test_scanobjectnn_variants_are_not_normalised(rng):
    files = {
        "pb-t50-rs": "main_split/{}_objectdataset_augmentedrot_scale75.h5",
        "obj-bg": "main_split/{}_objectdataset.h5",
        "obj-only": "main_split_nobg/{}_objectdataset.h5",
    }
    for label, name in enumerate(files.values()):
        for split in ("training", "test"):
            content = {"data": 9 + rng.random((2, 128, 3)), "label": [label] * 2}
            write_file(f"set/h5_files/{name.format(split)}", content)
    for label, variant in enumerate(files):
        dataset = load_data("set", variant=variant)
        assert dataset.test[0].label == label and dataset.classes[1] == "bin"
        assert stack_points(dataset.train).min() >= 9
    assert load_data("set/h5_files/main_split_nobg").test[0].label == 2


def test_shapenet55_pretrains_with_a_held_out_loss(cli, rng):
    names = [f"0269-ab-{i}.npy" for i in range(6)]
    write_file("set/ShapeNet-55/train.txt", "\n".join(names[:4]))
    write_file("set/ShapeNet-55/test.txt", "\n".join(names[4:]))
    for name in names:
        save_array(f"set/shapenet_pc/{name}", rng.normal(size=(8192, 3)))
    assert stack_points(load_data("set", "pretrain").train).shape == (4, 8192, 3)
    scores = cli.train(*"pretrain --data set --objective occupancy --steps 1 --lr 0".split())
    assert scores["held_out_loss"] == pytest.approx(np.log(2), abs=0.05)  # chance level
    with exits_with("no labels to classify"):
        cli.train("classify", "--data", "set")


def test_few_shot_folds_from_numpy_1_load_and_pickled_code_is_rejected(cli):
    shapes = [
        (np.float32(np.tile(make_shape(name, 200), 2)), i, np.int32(7 * i))
        for i, name in enumerate(["ball", "rod"])
    ]
    for fold in range(2):
        content = pickle.dumps({"train": shapes * 2, "test": shapes * (fold + 1)}, 3)
        write_file(f"set/2way_2shot/{fold}.pkl", content.replace(b"numpy._core", b"numpy.core"))
    assert len(load_data("set", "fewshot", way=2, shots=2, fold=1).test) == 4
    arguments = "fewshot --data set --way 2 --shots 2 --folds 2 --steps 10".split()
    assert cli.train(*arguments) == {"accuracy": 100, "std": 0, "folds": [100, 100]}
    write_file("set/2way_2shot/0.pkl", b"cos\nmkdir\n(S'executed'\ntR.")
    with exits_with("0.pkl.*os.mkdir"):
        cli.train(*arguments)
    assert not Path("executed").exists()


def test_shapenet_part_trains_on_train_and_val(rng):
    write_file("set/synsetoffset2category.txt", "Airplane\t02691156\nTable\t04379243\n")
    for split, names in dict(train=["train"], val=["val", "train"], test=["test"]).items():
        entries = json.dumps([f"shape_data/04379243/{name}" for name in names])
        write_file(f"set/train_test_split/shuffled_{split}_file_list.json", entries)
        rows = rng.normal(size=(200, 6))
        labels = 47.0 + (rows[:, 1] > rows[:, 1].mean())
        write_file(f"set/04379243/{split}.txt", format_rows(np.c_[rows, labels]))
    dataset = load_data("set", "segment")
    [sample] = dataset.test
    assert get_labels(dataset.train).tolist() == [15, 15] and len(sample.points) == 200
    assert np.array_equal(sample.point_labels, 47 + (sample.points[:, 1] > 0))


def test_s3dis_block_files_are_joined_in_numeric_order(rng):
    lines = sorted(f"indoor3d_sem_seg_hdf5_data/ply_data_all_{i}.h5\n" for i in range(12))
    write_file("set/all_files.txt", "".join(lines))
    write_file("set/room_filelist.txt", "".join(f"Area_{i // 2 + 1}_office_1\n" for i in range(12)))
    for i in range(12):
        points, labels = rng.random((1, 256, 9)) * ([1, 1, 3] * 3), np.full((1, 256), i, "u1")
        write_file(f"set/ply_data_all_{i}.h5", {"data": points, "label": labels})
    dataset = load_data("set", "segment", train_areas=(2,), test_areas=(6,))
    assert [sample.point_labels[0] for sample in dataset.train + dataset.test] == [2, 3, 10, 11]
    assert stack_points(dataset.test)[..., 1].max() > 2.9  # metres, y up
    assert [sample.point_labels[0] for sample in load_data("set", "segment").test] == [8, 9]
    with pytest.raises(UserError, match="must differ"):
        load_data("set", "segment", train_areas=(5,))


def test_s3dis_rooms_with_the_corrupt_line(rng):
    for area in (1, 5):
        for name, height in dict(floor_1=5, ceiling_1=8, stairs_1=6).items():
            rows = np.c_[rng.random((300, 2)) * [1.9, 0.9] + 20, [[height, 185, 185, 185]] * 300]
            content = format_rows(rows) + f"20 20 {height} 183 185\x10187\n"
            write_file(f"set/Area_{area}/hallway_6/Annotations/{name}.txt", content)
        write_file(f"set/Area_{area}/hallway_6/hallway_6.txt", "corrupt")
    [room] = load_data("set", "segment").test
    assert len(room.points) == 903 and len(room.lengths) == 2
    assert np.abs(room.points[:, ::2]).max() <= 0.501
    label_by_height = np.array([1, 12, -1, 0])
    assert np.array_equal(room.point_labels, label_by_height[room.points[:, 1].round().astype(int)])


def test_raw_modelnet_meshes_are_oriented_like_the_prepared_files(shared):
    meshes = {path.stem: path for path in (shared / "data/modelnet_meshes").rglob("*.off")}
    prepared = (shared / "data/modelnet40_normal_resampled/bathtub").glob("*.txt")
    paths = [path for path in prepared if path.stem in meshes]
    assert paths
    flips = [torch.tensor([x, 1, z]) for x in (1, -1) for z in (1, -1)]
    for path in paths:
        for name in ("train/bathtub_0001.off", "test/bathtub_0002.off"):
            write_file(f"raw/bathtub/{name}", meshes[path.stem].read_bytes())
        expected = pcpn.normalise_points(torch.tensor(data.read_modelnet_shape(path))).float()
        for flags in ({}, {"up": "z"}):
            points = torch.tensor(load_data("raw", "pretrain", points=1024, **flags).test[0].points)
            errors = [chamfer(points * flip, expected) for flip in flips]
            assert errors[0] < 1.1 * min(errors) and errors[0] < 0.9 * max(errors)


def test_up_axis_of_npz_files_is_stored_and_inherited_only_on_the_same_data(cli):
    expected = stack_points(load_data(write_npz_dataset("y_up")).test)
    Path("z_up").mkdir()
    for name in ("train.npz", "test.npz"):
        arrays = dict(np.load(f"y_up/{name}"))
        arrays["points"] = arrays["points"][..., [0, 2, 1]] * [1, -1, 1]
        np.savez(f"z_up/{name}", **arrays)
    assert np.array_equal(stack_points(load_data("z_up", up="z").test), expected)

    cli.train(*"pretrain --data z_up --up z --steps 2 --out run".split())
    scores = cli.eval("score", "run", "--data", "z_up")
    assert scores == cli.eval("score", "run", "--data", "y_up", "--up", "y")
    assert scores != cli.eval("score", "run", "--data", "y_up", "--up", "z")

    for name in ("z_up", "y_up"):  # both must give the network the same clouds
        cli.train("classify", "--init", "run", "--data", name, "--steps", 1, "--out", f"{name}_run")
    assert are_equal(load_run_weights("z_up_run"), load_run_weights("y_up_run"))


@pytest.mark.parametrize(
    "arrays, message", [({}, "no labels"), ({"labels": [0] * 12, "classes": ["a"]}, "different cl")]
)
def test_npz_test_split_must_match_the_training_split(arrays, message):
    points = np.load(f"{write_npz_dataset('set')}/test.npz")["points"]
    np.savez("set/test.npz", points=points, **arrays)
    with pytest.raises(UserError, match=message):
        load_data("set")
