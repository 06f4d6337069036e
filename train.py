"""Pre-train and fine-tune. One loop serves every task.

    python train.py                                         a first run, which plots its result
    python train.py pretrain --data pcpn --objective mae    the PCPN paper's method
    python train.py classify --data PATH [--init CKPT]
    python train.py fewshot  --data PATH [--init CKPT] --way 5 --shots 10
    python train.py segment  --data PATH [--init CKPT]
    torchrun --nproc-per-node 4 train.py pretrain           any task, on several GPUs

The default size is the papers', which needs a GPU; `--size tiny` or `--init tiny` suits a laptop.
"""

import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from data import AUGMENTATIONS, CloudBatch
from losses import point_cross_entropy
from patches import gather_points
from pcpn import normalise_points
from pcpn_mae import backend, cli, datasets, run_directory, training
from pcpn_mae.checkpoint import Checkpoint
from pcpn_mae.config import RunConfig, TrainConfig
from pcpn_mae.console import print_result
from pcpn_mae.datasets import Dataset
from pcpn_mae.datasets.splits import derive_seed, exclude_from_test
from pcpn_mae.figures import plot_run_figures
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.inference import seed_device
from pcpn_mae.metrics import Scores
from pcpn_mae.objectives import OBJECTIVES
from pcpn_mae.optim import set_learning_rate
from pcpn_mae.preprocessing.objects import flip_randomly
from pcpn_mae.tasks import evaluate

# Each task's loss on a batch. `weights` has one entry a class, and only segmentation uses it.


def augment_points(points: Tensor, config: RunConfig) -> Tensor:
    points = flip_randomly(points, config.preprocess.pose)
    return AUGMENTATIONS[config.train.augment].transform(points)


def pretrain_loss(
    model: nn.Module, batch: CloudBatch, config: RunConfig, weights: Tensor
) -> Tensor:
    points = data.sample_points(batch, config.preprocess.points)
    if config.preprocess.normalise:
        points = normalise_points(points)  # after sampling, as in Point-MAE
    output = model(augment_points(points, config), config.train.mask_ratio)
    return OBJECTIVES[config.train.objective].loss(output.prediction, output.target)


def classify_loss(
    model: nn.Module, batch: CloudBatch, config: RunConfig, weights: Tensor
) -> Tensor:
    points = data.sample_points(batch, config.preprocess.points)
    logits = model(augment_points(points, config), config.train.mask_ratio)
    return F.cross_entropy(logits, batch.labels, label_smoothing=config.train.smoothing)


def segment_loss(model: nn.Module, batch: CloudBatch, config: RunConfig, weights: Tensor) -> Tensor:
    N, Q = config.preprocess.points, config.train.queries
    if Q:  # ours: label only Q query points, sampled by class weight
        input_index, index = data.sample_queries(batch, N, Q, weights)
        points = gather_points(batch.points, torch.cat([input_index, index], 1))
        points, queries = augment_points(points, config).split([N, Q], 1)
        logits = model(points, batch.labels, queries, gather_points(batch.point_features, index))
        weights = torch.ones_like(weights)
    else:  # the papers: label every input point
        index = data.sample_with_replacement(batch, N)
        logits = model(augment_points(gather_points(batch.points, index), config), batch.labels)
    labels = gather_points(batch.point_labels, index).long()
    return point_cross_entropy(logits, labels, weights, config.train.smoothing)


LOSSES = {"pretrain": pretrain_loss, "classify": classify_loss, "segment": segment_loss}

# The loop


def get_learning_rate(step: int, total_steps: int, config: TrainConfig) -> float:
    """A linear warm-up, then cosine decay to 1e-6."""
    warmup = math.ceil(config.warmup * total_steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    min_lr, progress = min(1e-6, config.lr), (step - warmup) / (total_steps - warmup)
    return min_lr + (config.lr - min_lr) * (1 + math.cos(math.pi * progress)) / 2


def make_train_step(
    model: nn.Module,
    compute_loss: Callable[[nn.Module, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    config: RunConfig,
) -> Callable[[Tensor], Tensor]:
    """A function that takes one optimizer step on the clouds with given ids; returns the loss."""
    device = next(model.parameters()).device
    forward: Callable[[Tensor], Tensor] = partial(compute_loss, backend.wrap_distributed(model))
    if config.runtime.compile:
        forward = torch.compile(forward, fullgraph=backend.WORLD_SIZE == 1)

    def train_step(ids: Tensor) -> Tensor:
        with backend.optimized_forward(device, config.train.precision, config.runtime.compile):
            loss = forward(ids)
        loss.backward()
        if config.train.clip:
            nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return backend.capture_cuda_graph(train_step, device)


def train_model(
    model: nn.Module,
    checkpoint: Checkpoint,
    dataset: Dataset,
    directory: Path | None,
    defer_signals: bool,
) -> Checkpoint:
    """Train from `checkpoint.step` to the end. Each step is seeded, so resuming is exact."""
    config, device = checkpoint.config, next(model.parameters()).device
    clouds = training.build_training_clouds(dataset, config).to(device)
    weights = training.compute_class_weights(clouds, len(dataset.classes), config).to(device)
    sampler = training.BatchSampler(len(clouds), config, device)
    schedule = training.schedule_evaluations(sampler, config)
    optimizer = training.create_optimizer(model, config, checkpoint)

    def compute_loss(model: nn.Module, ids: Tensor, config: RunConfig = config) -> Tensor:
        return LOSSES[config.task](model, clouds[ids], config, weights)

    train_step = make_train_step(model, compute_loss, optimizer, config)
    # BatchNorm is calibrated on input like evaluation's, which only pre-training masks.
    eval_config = config if config.task == "pretrain" else config.replace(mask_ratio=0.0)
    eval_forward = partial(compute_loss, model, config=eval_config)

    with run_directory.RunRecorder(
        directory, checkpoint, model, optimizer, sampler, defer_signals
    ) as recorder:
        for step in range(recorder.step, sampler.total_steps):
            seed_device(derive_seed(config.train.seed, step, backend.RANK), device)
            lr = get_learning_rate(step, sampler.total_steps, config.train)
            set_learning_rate(optimizer, lr)
            loss = train_step(sampler[step])

            completed, scores = step + 1, None
            is_checkpoint_epoch = sampler.get_completed_epoch(completed) in config.runtime.keep
            if is_checkpoint_epoch or completed == sampler.total_steps:
                training.calibrate_batch_norm(model, eval_forward, sampler)
            elif completed in schedule.steps:
                training.calibrate_batch_norm(model, eval_forward, sampler, schedule.batch_count)
            if completed in schedule.steps:  # for the curves, not for model selection
                scores = training.evaluate_subset(model, checkpoint, dataset, schedule.cloud_count)
            recorder.record_step(loss, lr, scores)
        return recorder.finish(training.fit_lda_head(model, checkpoint, dataset))


def train_and_evaluate(
    config: RunConfig,
    dataset: Dataset,
    init: Checkpoint | None,
    resumed: Checkpoint | None,
    device: torch.device,
    directory: Path | None,
    defer_signals: bool = True,
) -> tuple[Checkpoint, Scores]:
    model, checkpoint = training.initialise_model(config, dataset, init, resumed)
    dataset = exclude_from_test(dataset, config, checkpoint.init_fingerprints)
    datasets.log_dataset(dataset, config)
    with use_fused_forward(model.to(device)):
        if not checkpoint.finished:
            checkpoint = train_model(model, checkpoint, dataset, directory, defer_signals)
        predictor = training.make_predictor(model, checkpoint, config)
        evaluation = evaluate(predictor, dataset, config)
        if directory:
            run_directory.write_scores(directory, checkpoint, evaluation.scores)
            plot_run_figures(directory, predictor, dataset, config, evaluation)
    return checkpoint, evaluation.scores


def main(argv: list[str] | None = None) -> None:
    command, overrides = cli.parse_train_args(argv, __doc__)
    with cli.configure_console():
        device = backend.setup_process(overrides.get("device", "auto"))
        with run_directory.open_run_directory(command, overrides) as directory:
            request = run_directory.load_request(command, overrides, directory)
            config = request.resolve(device)
            listing = datasets.list_dataset(config)
            config, listing = training.select_preprocessing(request, config, listing, device)
            if command != "fewshot":
                dataset = datasets.load_dataset(config, listing)
                _, scores = train_and_evaluate(
                    config, dataset, request.init, request.resumed, device, directory
                )
                cli.report_run(config, dataset, scores)
                return
            accuracies: list[float] = []
            for fold_config, dataset in datasets.iter_folds(config, listing):
                fold_directory = directory / f"fold-{fold_config.data.fold}"
                resumed = run_directory.find_checkpoint(fold_directory)
                _, scores = train_and_evaluate(
                    fold_config, dataset, request.init, resumed, device, fold_directory
                )
                accuracies.append(scores["accuracy"])
            mean, std = statistics.fmean(accuracies), statistics.pstdev(accuracies)
            summary = {"accuracy": mean, "std": std, "folds": accuracies}
            run_directory.write_json(summary, directory / "metrics.json")
            print_result(summary, config.runtime.json)


if __name__ == "__main__":
    main()
