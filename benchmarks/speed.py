"""Whole steps of our form, interleaved with those of the textbook form.

    python benchmarks/speed.py [--only pre-training ...] [--rounds 5] [--size tiny] [--compile]

The textbook form is the plain models.py, run as the official code runs it: every patch is
tokenized, and AdamW has its defaults. It shares our FPS and kNN. Each form has its own process,
ours set up as the commands do. Each round times every form once, and the table gives medians.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import torch
from common import print_header, print_row

import data
import models
import pcpn
import train
from patches import group, random_mask, sort_visible_first
from pcpn_mae import backend, training
from pcpn_mae.checkpoint import Checkpoint
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.inference import Predictor
from pcpn_mae.presets import resolve_architecture, resolve_config
from pcpn_mae.tasks import TASKS, build_model


class Workload(NamedTuple):
    task: str
    points: int
    cpu_batch_size: int
    gpu_batch_size: int  # the papers'


class Form(NamedTuple):
    model: str  # "textbook", or a key of MODELS
    precision: str
    compile: bool = False


WORKLOADS = {
    "pre-training": Workload("pretrain", 1024, 32, 128),
    "fine-tuning": Workload("classify", 1024, 32, 32),
    "inference": Workload("classify", 1024, 32, 32),
    "segmentation": Workload("segment", 2048, 8, 16),
}
WARMUP_ROUNDS = 3  # until the heap stops growing


class TextbookAutoencoder(models.Autoencoder):
    def forward(self, points, mask_ratio):
        backbone, config = self.backbone, self.backbone.config
        H, centres = int(mask_ratio * config.patches), backbone.sample_centres(points)
        centres = sort_visible_first(centres, random_mask(centres, mask_ratio))
        patches = group(points, centres, config.patch_size)
        tokens = backbone.tokenizer(patches, centres)[:, :-H]
        encoded = backbone.encoder(tokens, backbone.position(centres[:, :-H]))
        return models.Reconstruction(self.decode(encoded, centres), patches[:, -H:], centres)


def make_step(name, form, size, batch_size, device, exit_stack):
    """A function that runs one step of the workload `name` in this form."""
    task, N = WORKLOADS[name][:2]
    is_textbook = form.model == "textbook"
    flags = dict(
        objective="mae", points=N, size=size, precision=form.precision, compile=form.compile
    )
    config = resolve_config(task, flags | ({} if is_textbook else {"model": form.model}), "pcpn")
    architecture, is_segmenter = resolve_architecture(config, None), task == "segment"
    classes = data.PART_NAMES if is_segmenter else data.MODELNET40
    checkpoint = Checkpoint(
        task, size, architecture, config.to_settings(), head=TASKS[task].get_head(config),
        classes=classes, categories=data.PARTS if is_segmenter else {},
    )  # fmt: skip
    is_official_mae = is_textbook and task == "pretrain"
    model = TextbookAutoencoder(architecture) if is_official_mae else build_model(checkpoint)
    model.to(device).train(name != "inference")
    clouds = data.CloudBatch.from_points(*pcpn.stacks(torch.arange(batch_size), points=N)).to(
        device
    )
    ids, weights = torch.arange(batch_size, device=device), torch.ones(len(classes), device=device)

    def compute_loss(model, ids):
        return train.LOSSES[task](model, clouds[ids], config, weights)

    if not is_textbook:
        backend.setup_process(str(device))
        exit_stack.enter_context(use_fused_forward(model))
        if name == "inference":
            predictor = Predictor(model, config.preprocess, form.precision)
            return lambda: predictor.map_batches(model, clouds.points)
        optimizer = training.create_optimizer(model, config, checkpoint)
        train_step = train.make_train_step(model, compute_loss, optimizer, config)
        return lambda: train_step(ids)

    recipe = config.train
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay)
    autocast = torch.autocast(device.type, torch.bfloat16, form.precision == "bfloat16")

    def run_inference():
        with torch.no_grad(), autocast:
            model(clouds.points).cpu()

    def run_training_step():
        with autocast:
            loss = compute_loss(model, ids)
        loss.backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimizer.step()
        optimizer.zero_grad()

    return run_inference if name == "inference" else run_training_step


class Worker:
    """The state of one form's process."""

    exit_stack = ExitStack()

    @classmethod
    def start(cls, name, form, size, batch_size, device):
        cls.device, cls.idle_megabytes = device, get_peak_megabytes()
        cls.step = make_step(name, form, size, batch_size, device, cls.exit_stack)
        if form.compile:
            cls.step()

    @classmethod
    def time_step(cls):
        repeats = 1 if cls.device.type == "cpu" else 10
        start = time.perf_counter()
        for _ in range(repeats):
            cls.step()
        if cls.device.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / repeats

    @classmethod
    def measure_memory(cls):
        """The peak megabytes that the workload added, including the model."""
        if cls.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return get_peak_megabytes() - cls.idle_megabytes


def get_peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure_forms(name, forms, size, batch_size, device, rounds):
    """Each form's clouds a second, and its peak megabytes."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {form: stack.enter_context(ProcessPoolExecutor(1, spawn)) for form in forms}
        starts = [workers[f].submit(Worker.start, name, f, size, batch_size, device) for f in forms]
        for start in starts:
            start.result()
        seconds = {form: [] for form in forms}
        for _ in range(WARMUP_ROUNDS + rounds):
            for form, worker in workers.items():
                seconds[form].append(worker.submit(Worker.time_step).result())
                time.sleep(0.05)  # until its threads stop spinning
        rates = {f: batch_size / statistics.median(seconds[f][WARMUP_ROUNDS:]) for f in forms}
        return rates, {form: workers[form].submit(Worker.measure_memory).result() for form in forms}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", choices=models.SIZES, default="base")
    parser.add_argument("--batch-size", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", help="of our training")
    parser.add_argument("--compile", action="store_true", help="also time ours with --compile")
    args = parser.parse_args()
    device = backend.select_device(args.device)
    training_precision = backend.resolve_precision(args.precision, device)
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{device} ({cpu})"
    print(f"Clouds a second with torch {torch.__version__} on {hardware}")
    print_header(
        "Workload", "Batch", "Textbook, float32", "Textbook, bfloat16", "Ours", "Our precision",
        "Speed-up", "PointGame", "Compiled", "Peak MB, ours / textbook",
    )  # fmt: skip
    for name in args.only:
        workload = WORKLOADS[name]
        default_size = workload.gpu_batch_size if device.type == "cuda" else workload.cpu_batch_size
        batch_size = args.batch_size or default_size
        precision = "float32" if name == "inference" else training_precision
        textbook, autocast = Form("textbook", "float32"), Form("textbook", "bfloat16")
        ours, pointgame = Form("point-mae", precision), Form("pointgame", precision)
        compiled = ours._replace(compile=True)
        forms = [textbook, ours, pointgame]
        forms += [autocast] * (training_precision == "bfloat16")  # emulation is no baseline
        forms += [compiled] * (args.compile and name != "inference")
        rates, memory = measure_forms(name, forms, args.size, batch_size, device, args.rounds)
        cells = {form: f"{rate:,.1f}" for form, rate in rates.items()}
        print_row(
            name, batch_size, cells[textbook], cells.get(autocast, ""), cells[ours], precision,
            f"{rates[ours] / rates[textbook]:.2f}x", cells[pointgame], cells.get(compiled, ""),
            f"{memory[ours]:,.0f} / {memory[textbook]:,.0f}",
        )  # fmt: skip


if __name__ == "__main__":
    main()
